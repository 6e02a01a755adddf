#include "engine/backend/cuda/device_model.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "engine/base/error.h"
#include "kernels/cuda/rows.h"

namespace nibble::cuda {
namespace {

constexpr size_t RoundUpTo(size_t multiple, size_t value) {
  return (value + multiple - 1) / multiple * multiple;
}

std::vector<float> InRotaryOrder(const std::vector<float>& gain) {
  std::vector<float> ordered(gain.size());
  for (int dim = 0; dim < std::ssize(gain); ++dim)
    ordered[dim] = gain[RotarySourceDim(dim, gain.size())];
  return ordered;
}

constexpr size_t kLargeBytes = 16 << 20;

void CheckRoom(size_t bytes) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  Check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for free memory");
  if (bytes <= free_bytes) return;
  throw Error(ErrorKind::kUnavailable,
              "the model needs " + std::to_string(bytes >> 20) + " MiB more and the GPU has " +
                  std::to_string(free_bytes >> 20) +
                  " MiB free; try --quantization int4, a lower --max-num-seqs or "
                  "--max-num-batched-tokens, or --device cpu");
}

void CheckWidths(const Program& program) {
  for (const int width : program.value_widths) {
    if (width % 8 == 0) continue;
    throw Error(ErrorKind::kBadModel, "on a GPU, layer widths must be multiples of 8, and " +
                                          std::to_string(width) + " is not; use --device cpu");
  }
}

}  // namespace

template <typename T>
T* DeviceModel::Allocate(size_t count) {
  if (count * sizeof(T) >= kLargeBytes) CheckRoom(count * sizeof(T));
  return reinterpret_cast<T*>(
      allocations_.emplace_back(MakeDeviceArray<uint8_t>(count * sizeof(T))).get());
}

template <typename T>
T* DeviceModel::BufferFor(ValueId value, size_t size) {
  void*& buffer = buffers_[{value, size * sizeof(T)}];
  if (buffer == nullptr) buffer = Allocate<T>(size);
  return static_cast<T*>(buffer);
}

const float* DeviceModel::Constant(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  auto* device = Allocate<float>(values.size());
  Check(cudaMemcpy(device, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice),
        "copying a constant");
  return device;
}

DeviceModel::DeviceModel(const Program& program, const Queue& queue, DType type, bool fp8_cache,
                         const BackendInfo& limits, int num_threads)
    : program_(&program),
      queue_(queue),
      type_(type),
      fp8_cache_(fp8_cache),
      max_rows_(limits.max_step_tokens),
      max_logit_rows_(limits.max_logit_rows) {
  CheckWidths(program);
  const std::vector<Stage> stages = FuseStages(program);
  square_sums_ = Allocate<SquareSum>(stages.size() * max_rows_);  // A stage has at most one norm.
  linear_workspace_ = {
      Allocate<float>(size_t{LinearWorkspace::kMaxBlocks} * LinearWorkspace::kSumsPerBlock),
      Allocate<int>(LinearWorkspace::kMaxBlocks)};
  attention_workspace_ = Allocate<uint8_t>(DecodeWorkspaceBytes(queue));
  sampled_tokens_ = Allocate<int32_t>(max_logit_rows_);
  const AttentionStage* last_attention = nullptr;
  for (const Stage& stage : stages) {
    if (const auto* attention = std::get_if<AttentionStage>(&stage)) last_attention = attention;
  }
  for (const Stage& stage : stages) {
    std::visit([this](const auto& each) { Lower(each); }, stage);
    const auto* attention = std::get_if<AttentionStage>(&stage);
    if (attention != nullptr && attention == last_attention)
      LowerNarrowing(attention->attention->out);
  }
  LoadWeights(num_threads);
  joined_.clear();
  program_ = nullptr;
}

size_t DeviceModel::PageBytes() const {
  size_t bytes = 0;
  for (const KvCache& cache : caches_) bytes += cache.PageBytes();
  return bytes;
}

void DeviceModel::AllocateCache(int num_pages) {
  auto* next = Allocate<uint8_t>(PageBytes() * num_pages);
  for (KvCache& cache : caches_) {
    cache.data = next;
    next += cache.PageBytes() * num_pages;
  }
}

void DeviceModel::Enqueue(const StepInputs& step) const {
  for (const auto& launch : launches_) launch(step);
}

void DeviceModel::Lower(const EmbedStage& stage) {
  for (int table = 0; table < std::ssize(program_->rotary_tables); ++table)
    turns_[table] = LowerTurns(table);
  const PackedMatrix* table = &MatrixFor(*stage.embed->table);
  launches_.emplace_back([this, table, out = LowerNorm(*stage.norm)](const StepInputs& step) {
    Embed(queue_,
          {*table, step.shape.num_rows, step.tokens, sampled_tokens_, out, num_norms_, max_rows_});
  });
}

void DeviceModel::Lower(const AttentionStage& stage) {
  const AttentionOp& op = *stage.attention;
  CheckAttentionShape(op.shape);
  const KvCache* cache =
      &caches_.emplace_back(KvCache{nullptr, op.shape.num_kv_heads, op.shape.head_dim, fp8_cache_});
  void* queries = BufferFor<uint16_t>(
      op.queries, static_cast<size_t>(max_rows_) * program_->value_widths[op.queries]);
  LowerProjection(stage, *cache, queries);

  AttentionParams params = {.shape = op.shape,
                            .dtype = type_,
                            .fp8_cache = fp8_cache_,
                            .queries = queries,
                            .output = WritePlain(op.out)};
  launches_.emplace_back(
      [this, params, cache, group = op.cache_group](const StepInputs& step) mutable {
        params.cache = cache->data;
        params.page_tables = step.page_tables;
        const StepInputs::CacheGroup& inputs = step.groups[group];
        if (step.shape.num_decode_chunks > 0) {
          DecodeAttention(queue_, params, inputs.decode_chunks, step.shape.num_decode_chunks,
                          attention_workspace_);
        }
        if (step.num_prefill_tiles > 0) {
          PrefillAttention(queue_, params, inputs.prefill_tiles, step.num_prefill_tiles);
        }
      });
}

// The linear kernel turns and stores the heads itself, unless they are normalized first.
void DeviceModel::LowerProjection(const AttentionStage& stage, const KvCache& cache,
                                  void* queries) {
  const JoinedLinear& joined = joined_.emplace_back(stage);
  const PackedMatrix* weights = &MatrixFor(joined);
  LinearParams linear = ReadBy(stage.queries->in, joined.Bias());
  const auto destination = [&cache, queries, num_heads = stage.attention->shape.num_heads,
                            group = stage.attention->cache_group,
                            turns = turns_.at(stage.rotary->table)](const StepInputs& step) {
    return AttentionInput{queries, num_heads, cache, step.groups[group].slots, turns};
  };
  if (stage.query_norm == nullptr) {
    launches_.emplace_back([this, linear, weights, destination](const StepInputs& step) mutable {
      linear.out = destination(step);
      LaunchLinear(linear, *weights, step.shape.num_rows);
    });
    return;
  }

  auto* sums = BufferFor<float>(stage.queries->out, static_cast<size_t>(max_rows_) * joined.rows());
  linear.out = FloatOutput{sums, joined.rows()};
  AddLinear(*weights, linear);
  HeadNormParams norm = {.sums = sums,
                         .query_gain = Constant(InRotaryOrder(stage.query_norm->gain)),
                         .key_gain = Constant(InRotaryOrder(stage.key_norm->gain)),
                         .epsilon = stage.query_norm->epsilon,
                         .type = type_};
  launches_.emplace_back([this, norm, destination](const StepInputs& step) mutable {
    norm.num_rows = step.shape.num_rows;
    norm.out = destination(step);
    NormalizeHeads(queue_, norm);
  });
}

void DeviceModel::Lower(const ResidualStage& stage) {
  LinearParams linear = ReadBy(stage.linear->in, stage.linear->bias);
  linear.out = LowerNorm(*stage.norm);
  AddLinear(MatrixFor(*stage.linear->weights), linear);
}

void DeviceModel::Lower(const GatedStage& stage) {
  const JoinedLinear& joined = joined_.emplace_back(stage);
  LinearParams linear = ReadBy(stage.gate->in, joined.Bias());
  linear.out = GatedOutput{WritePlain(stage.activation->out), stage.activation->activation};
  AddLinear(MatrixFor(joined), linear);
}

void DeviceModel::Lower(const LogitsStage& stage) {
  const PackedMatrix* head = &MatrixFor(*stage.logits->head);
  logits_.row_stride = RoundUpTo(8, head->rows);
  logits_.data = Allocate<float>(static_cast<size_t>(max_logit_rows_) * logits_.row_stride);
  LinearParams linear = ReadBy(stage.logits->in, {});
  linear.out = logits_;
  AddLinear(*head, linear);
}

// After the last attention no row affects another, so only those whose logits are wanted go on.
void DeviceModel::LowerNarrowing(ValueId attended) {
  KeepRowsParams params = {.activations = operands_.at(attended).input.scaled,
                           .residual = residual_.data(),
                           .residual_cols = static_cast<int>(residual_.size() / max_rows_)};
  launches_.emplace_back([this, params](const StepInputs& step) mutable {
    params.rows = step.logit_rows;
    params.num_rows = step.num_logit_rows;
    if (params.rows != nullptr && params.num_rows > 0) KeepRows(queue_, params);
  });
  narrowed_ = true;
}

const float2* DeviceModel::LowerTurns(int table) {
  const std::vector<float>& frequencies = program_->rotary_tables[table].frequencies;
  TurnParams params = {.frequencies = Constant(frequencies),
                       .num_frequencies = static_cast<int>(frequencies.size()),
                       .turns = Allocate<float2>(max_rows_ * frequencies.size())};
  launches_.emplace_back([this, params](const StepInputs& step) mutable {
    params.positions = step.positions;
    params.num_rows = step.shape.num_rows;
    ComputeTurns(queue_, params);
  });
  return params.turns;
}

ResidualOutput DeviceModel::LowerNorm(const NormOp& norm) {
  // The residual times the gain is stored before it is normalized. With a gain of at most 1 that
  // overflows fp16 only where the residual itself would.
  std::vector<float> gain = norm.gain;
  float gain_scale = 1;
  for (const float each : gain) {
    while (gain_scale < std::abs(each)) gain_scale *= 2;
  }
  for (float& each : gain) each /= gain_scale;
  const NormInput input = {Constant(gain), WritePlain(norm.out),
                           square_sums_ + static_cast<size_t>(num_norms_++) * max_rows_};
  operands_[norm.out] = {input, norm.epsilon, gain_scale};
  const size_t size = max_rows_ * norm.gain.size();
  residual_ = {BufferFor<float>(norm.in, size), size};
  return {residual_.data(), input};
}

Activations DeviceModel::WritePlain(ValueId value) {
  Activations activations = {nullptr, program_->value_widths[value]};
  activations.data = BufferFor<uint16_t>(value, activations.Size(max_rows_));
  operands_[value] = {.input = {.scaled = activations}};
  return activations;
}

LinearParams DeviceModel::ReadBy(ValueId in, const std::vector<float>& bias) {
  const Operand& operand = operands_.at(in);
  return {.in = operand.input.scaled,
          .square_sums = operand.input.square_sums,
          .epsilon = operand.epsilon,
          .bias = Constant(bias),
          .workspace = linear_workspace_,
          .gain_scale = operand.gain_scale};
}

void DeviceModel::AddLinear(const PackedMatrix& weights, const LinearParams& params) {
  launches_.emplace_back([this, &weights, params, narrowed = narrowed_](const StepInputs& step) {
    const int num_rows = narrowed ? step.num_logit_rows : step.shape.num_rows;
    if (num_rows > 0) LaunchLinear(params, weights, num_rows);
  });
}

void DeviceModel::LaunchLinear(LinearParams params, const PackedMatrix& weights,
                               int num_rows) const {
  params.weights = weights;
  params.num_rows = num_rows;
  Linear(queue_, params);
}

const PackedMatrix& DeviceModel::MatrixFor(const WeightSource& source) {
  for (const WeightUpload& known : matrices_) {
    if (known.source == &source) return known.matrix;
  }
  return matrices_.emplace_back(WeightUpload{&source, PackedMatrix::For(source, type_)}).matrix;
}

// One allocation holds them all: each would otherwise be rounded up to 2 MB.
void DeviceModel::LoadWeights(int num_threads) {
  constexpr size_t kAlignment = 1024;
  for (const WeightUpload& each : matrices_)
    weight_bytes_ += RoundUpTo(kAlignment, each.matrix.Bytes());
  auto* next = Allocate<uint8_t>(weight_bytes_);
  for (WeightUpload& each : matrices_) {
    each.matrix.data = next;
    next += RoundUpTo(kAlignment, each.matrix.Bytes());
  }
  UploadWeights(std::vector(matrices_.begin(), matrices_.end()), num_threads);
}

}  // namespace nibble::cuda
