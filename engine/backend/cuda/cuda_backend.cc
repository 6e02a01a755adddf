#include "engine/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <thread>

#include "engine/backend/cuda/device_model.h"
#include "engine/backend/cuda/device_sampler.h"
#include "engine/backend/cuda/training/training_ground.h"
#include "engine/base/error.h"

namespace nibble {
namespace cuda {
namespace {

constexpr int kDefaultMaxSequences = 256;
constexpr int kDefaultStepTokens = 4096;
// Left free for graphs, kernels that load late and other programs' growth.
constexpr int64_t kSpareBytes = int64_t{512} << 20;
// With a decode step of a few milliseconds, training then has about three quarters of the time.
constexpr double kTrainingSliceSeconds = 0.010;
// Graphs of steps with adapters are made anew past this many: their shapes have no useful bound.
constexpr int kMaxAdapterGraphs = 192;

// Rows and chunks are padded up to one of these sizes, each of which has a graph.
int Bucket(int count, int limit) {
  const int step = count <= 64 ? 8 : (count <= 256 ? 16 : 32);
  const int size = count <= 8 ? std::bit_ceil<unsigned>(count) : (count + step - 1) / step * step;
  return std::min(size, limit);
}

struct Memory {
  int64_t free_bytes;
  int64_t total_bytes;
};

Memory QueryMemory() {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  Check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for free memory");
  return {static_cast<int64_t>(free_bytes), static_cast<int64_t>(total_bytes)};
}

DType ChooseType(const Program& program, const BackendOptions& options) {
  if (options.dtype == DType::kF32) {
    throw Error(ErrorKind::kInvalidArgument, "a GPU computes in float16 or bfloat16, not float32");
  }
  return options.dtype.value_or(program.trained_type == DType::kF16 ? DType::kF16 : DType::kBF16);
}

Queue ChooseQueue(cudaStream_t stream, const BackendOptions& options) {
  Queue queue = MakeQueue(stream);
  if (options.portable_kernels) queue.arch = Arch::kPortable;
  return queue;
}

BackendInfo ChooseLimits(const BackendOptions& options) {
  BackendInfo info = {
      .page_size = kPageSize, .max_context = options.max_context, .overlaps_host = true};
  const int sequences = options.max_sequences > 0 ? options.max_sequences : kDefaultMaxSequences;
  info.max_step_tokens = options.max_step_tokens > 0 ? options.max_step_tokens
                                                     : std::max(kDefaultStepTokens, sequences);
  info.max_sequences = std::min(sequences, info.max_step_tokens);
  info.max_logit_rows = std::min(std::max(2 * info.max_sequences, 256), info.max_step_tokens);
  if (options.max_adapters == 0) return info;
  if (options.max_adapter_rank > kMaxAdapterRank) {
    throw Error(ErrorKind::kInvalidArgument,
                "on a GPU, --max-lora-rank is at most " + std::to_string(kMaxAdapterRank));
  }
  info.max_adapters = options.max_adapters;
  info.max_adapter_rank = options.max_adapter_rank;
  return info;
}

const AttentionShape& FirstAttention(const Program& program) {
  for (const Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) return attention->shape;
  }
  throw Error(ErrorKind::kBadModel, "the model has no attention layer");
}

// From the rates that the kernels reach on an H100, scaled by the number of SMs.
StepCost PredictCost(const Program& program, const Queue& queue, double weight_bytes) {
  const double share = queue.num_sms / 132.0;
  const double flops = share * (queue.arch == Arch::kHopper ? 620e12 : 200e12);
  StepCost cost = {.seconds_per_step = weight_bytes / (share * 2500e9), .budget_seconds = 0.040};
  for (const Op& op : program.ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) {
      cost.seconds_per_token += 2.0 * linear->weights->rows() * linear->weights->cols() / flops;
    } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      cost.seconds_per_pair +=
          4.0 * attention->shape.num_heads * attention->shape.head_dim / (0.7 * flops);
    }
  }
  return cost;
}

class CudaBackend : public Backend {
 public:
  CudaBackend(const Program& program, const BackendOptions& options)
      : queue_(ChooseQueue(stream_.get(), options)),
        type_(ChooseType(program, options)),
        info_(ChooseLimits(options)),
        model_(program, queue_, type_, options.fp8_kv_cache, info_,
               options.threads > 0 ? options.threads
                                   : std::clamp<int>(std::thread::hardware_concurrency(), 1, 16)),
        sampler_(queue_,
                 {.logits = model_.logits(),
                  .vocab_size = program.vocab_size,
                  .row_stride = model_.logits_stride(),
                  .tokens = model_.sampled_tokens()},
                 info_.max_logit_rows),
        uploader_(info_, program.cache_windows.size(), FirstAttention(program)) {
    if (options.training_bytes) ReserveForTraining(program, options);
    AllocateCache(options);
    cudaDeviceProp properties = {};
    Check(cudaGetDeviceProperties(&properties, 0), "describing the device");
    info_.device = std::string(properties.name) + (type_ == DType::kF16 ? ", fp16" : ", bf16") +
                   (options.fp8_kv_cache ? ", fp8 KV cache" : "") +
                   (queue_.arch == Arch::kHopper ? ", Hopper kernels" : ", portable kernels");
    info_.weight_bytes = model_.weight_bytes();
    info_.cost = PredictCost(program, queue_, info_.weight_bytes);
    CaptureDecodeGraphs(program.cache_windows.size());
  }

  // Steps in flight still use the memory that the members free.
  ~CudaBackend() override { cudaStreamSynchronize(queue_.stream); }

  const BackendInfo& info() const override { return info_; }

  void Forward(const StepPlan& plan) override {
    const auto is_long = [](const AttentionChunk& chunk) {
      return chunk.num_rows > kMaxDecodeRows;
    };
    const int num_rows = plan.tokens.size();
    const int num_decoding =
        std::find_if(plan.chunks.begin(), plan.chunks.end(), is_long) - plan.chunks.begin();
    StepShape shape = {num_rows, num_decoding};
    if (info_.max_adapters > 0) shape.adapter_slices = model_.adapters().SlicesFor(plan);
    if (num_decoding < std::ssize(plan.chunks) || std::ssize(plan.logit_rows) < num_rows) {
      model_.Enqueue(uploader_.Upload(plan, shape, queue_.stream));
      return;
    }
    shape.num_rows = Bucket(num_rows, info_.max_logit_rows);
    shape.num_decode_chunks = Bucket(num_decoding, info_.max_sequences);
    Check(cudaGraphLaunch(GraphFor(uploader_.Upload(plan, shape, queue_.stream)), queue_.stream),
          "starting a step");
  }

  void Sample(const SamplePlan& plan) override { sampler_.Enqueue(plan); }
  std::span<const SampleResult> Collect() override { return sampler_.Collect(); }

  void ReadLogits(int index, std::span<float> out) override {
    const float* row = model_.logits() + static_cast<size_t>(index) * model_.logits_stride();
    Check(cudaMemcpyAsync(out.data(), row, out.size_bytes(), cudaMemcpyDeviceToHost, queue_.stream),
          "copying logits");
    Check(cudaStreamSynchronize(queue_.stream), "waiting for logits");
  }

  std::unique_ptr<Trainer> MakeTrainer(const TrainerState& state,
                                       const TrainerOptions& options) override {
    return training_ ? training_->MakeTrainer(state, options)
                     : Backend::MakeTrainer(state, options);
  }

  void LoadAdapter(int slot, const Adapter& adapter) override {
    model_.adapters().Load(slot, adapter);
  }

 private:
  // What --gpu-memory-utilization still allows.
  int64_t AllowedBytes(const BackendOptions& options) const {
    const Memory now = QueryMemory();
    const int64_t own_bytes = std::max<int64_t>(at_start_.free_bytes - now.free_bytes, 0);
    return options.gpu_memory_utilization * now.total_bytes - own_bytes;
  }

  static int64_t FreeBytes() {
    return std::max<int64_t>(QueryMemory().free_bytes - kSpareBytes, 0);
  }

  void ReserveForTraining(const Program& program, const BackendOptions& options) {
    training_.emplace(program, model_.placements(), queue_, options,
                      std::clamp<int64_t>(AllowedBytes(options), 0, FreeBytes()));
    info_.training_bytes = training_->bytes();
    info_.training_slice_seconds = kTrainingSliceSeconds;
  }

  void AllocateCache(const BackendOptions& options) {
    const int64_t page_bytes = model_.PageBytes();
    const int64_t free_pages = FreeBytes() / page_bytes;
    // More than every sequence at its longest could only ever hold old prefixes.
    const int64_t useful_pages = int64_t{info_.max_sequences} * (info_.max_context / kPageSize + 1);
    const int64_t pages = options.kv_cache_tokens > 0
                              ? (options.kv_cache_tokens - 1) / kPageSize + 1
                              : std::min({AllowedBytes(options) / page_bytes, free_pages,
                                          std::max<int64_t>(useful_pages, 1024)});
    if (pages > free_pages) {
      throw Error(ErrorKind::kInvalidArgument, "--kv-cache-tokens " +
                                                   std::to_string(options.kv_cache_tokens) +
                                                   " does not fit: the GPU has room for " +
                                                   std::to_string(free_pages * kPageSize));
    }
    if (pages <= 0) {
      throw Error(ErrorKind::kUnavailable,
                  "the weights leave no GPU memory for the KV cache; raise "
                  "--gpu-memory-utilization or use a smaller model");
    }
    model_.AllocateCache(pages);
    info_.num_pages = pages;
    info_.kv_cache_bytes = pages * page_bytes;
    info_.max_context = std::min<int64_t>(info_.max_context, pages * kPageSize);
  }

  // Those of plain decoding are made ahead, from a step that is all padding. Speculation's shapes,
  // with more rows than chunks, are many, and wait for their first use.
  void CaptureDecodeGraphs(int num_groups) {
    StepPlan padding;
    padding.page_tables.resize(num_groups);
    for (int size = 0; size < info_.max_sequences;) {
      size = Bucket(size + 1, info_.max_sequences);
      GraphFor(
          uploader_.Upload(padding, {Bucket(size, info_.max_logit_rows), size}, queue_.stream));
      Check(cudaStreamSynchronize(queue_.stream), "preparing a graph");
    }
  }

  cudaGraphExec_t GraphFor(const StepInputs& step) {
    const bool adapted = !step.shape.adapter_slices.empty();
    if (adapted && adapter_graphs_.size() == kMaxAdapterGraphs &&
        !adapter_graphs_.contains(step.shape)) {
      adapter_graphs_.clear();  // One that is running is freed when it ends.
    }
    GraphExec& graph = (adapted ? adapter_graphs_ : graphs_)[step.shape];
    if (graph == nullptr) {
      graph = Capture(queue_.stream, [&] { model_.Enqueue(step); });
      Check(cudaGraphUpload(graph.get(), queue_.stream), "uploading a graph");
    }
    return graph.get();
  }

  Memory at_start_ = QueryMemory();
  Stream stream_ = MakeStream();
  Queue queue_;
  DType type_;
  BackendInfo info_;
  DeviceModel model_;
  DeviceSampler sampler_;
  StepUploader uploader_;
  std::optional<TrainingGround> training_;
  std::map<StepShape, GraphExec> graphs_;
  std::map<StepShape, GraphExec> adapter_graphs_;
};

}  // namespace
}  // namespace cuda

std::optional<std::string> WhyNoCudaDevice() {
  int major = 0;
  const cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (status == cudaErrorInsufficientDriver)
    return "no NVIDIA driver, or one older than this build's CUDA";
  if (status != cudaSuccess) return cudaGetErrorString(status);
  if (major < 8) return "the GPU is older than Ampere (sm_80)";
  return std::nullopt;
}

std::unique_ptr<Backend> MakeCudaBackend(const Program& program, const BackendOptions& options) {
  return std::make_unique<cuda::CudaBackend>(program, options);
}

}  // namespace nibble
