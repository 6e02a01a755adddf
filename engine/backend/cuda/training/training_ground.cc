#include "engine/backend/cuda/training/training_ground.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "engine/backend/cuda/training/pass_runner.h"
#include "kernels/cuda/training/optimizers.h"

namespace nibble::cuda {
namespace {

int64_t ChooseTrainingBytes(const FrozenModel& model, const BackendOptions& options,
                            int64_t spare_bytes) {
  const int64_t asked = options.training_bytes.value_or(0);
  if (asked > spare_bytes) {
    throw Error(ErrorKind::kInvalidArgument,
                std::to_string(asked >> 20) + " MiB cannot be reserved for training: beside the " +
                    "model the GPU has " + std::to_string(spare_bytes >> 20) + " MiB to spare");
  }
  if (asked > 0) return asked;
  return std::min<int64_t>(spare_bytes / 3,
                           AmpleTrainerBytes(model, options.max_adapter_rank, options.max_context));
}

// Steps neither wait for a stream of this kind nor hold it up.
Stream MakeSideStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Stream(stream);
}

}  // namespace

class TrainingGround::DeviceTrainer : public Trainer {
 public:
  DeviceTrainer(const TrainingGround& ground, const TrainerState& state,
                const TrainerOptions& options)
      : ground_(ground),
        stream_(ground.queue_.stream),
        size_(FitTrainer(ground.model_, state.adapter, options, ground.bytes_)),
        memory_(ground.model_, size_, ground.memory_.get()),
        // An H100's rate, until a slice has been timed.
        seconds_per_work_(132.0 / ground.queue_.num_sms / 250e12) {
    Write(state.adapter.values, size_.num_values, memory_.values);
    Write({}, size_.num_values, memory_.gradients);
    Write(state.moments, NumMoments(), memory_.moments);
    ListTensors();
    Wait();
  }

  int max_rows() const override { return size_.max_rows; }
  bool recomputes() const override { return size_.recomputes; }

  void Begin(TrainingPass pass) override {
    if (std::ssize(pass.tokens) > size_.max_rows)
      throw Error(ErrorKind::kInternal, "a pass has more rows than the trainer made room for");
    runner_.emplace(PassContext{ground_.queue_, ground_.blas_, ground_.model_, size_, memory_},
                    pass);
    pieces_ = runner_->pieces();
    num_labelled_ = runner_->num_labelled();
  }

  bool Advance(double seconds) override {
    if (pieces_.empty()) return true;
    Check(cudaEventRecord(start_.get(), stream_), "timing a slice");
    double work = 0;
    do {
      pieces_.front().enqueue();
      work += pieces_.front().work;
      pieces_ = pieces_.subspan(1);
    } while (!pieces_.empty() && (work + pieces_.front().work) * seconds_per_work_ <= seconds);
    Check(cudaEventRecord(end_.get(), stream_), "timing a slice");
    Wait();

    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, start_.get(), end_.get()), "timing a slice");
    // One slow slice, such as one that loads a kernel, moves the rate only a little.
    if (work > 0) {
      const double ratio = milliseconds / 1e3 / work / seconds_per_work_;
      seconds_per_work_ *= std::pow(std::clamp(ratio, 0.25, 4.0), 0.25);
    }
    return pieces_.empty();
  }

  PassResult Result() const override {
    const std::vector<float> losses = Read(memory_.losses, num_labelled_);
    const std::vector<int32_t> correct = Read(memory_.correct, num_labelled_);
    return {std::accumulate(losses.begin(), losses.end(), 0.0),
            std::accumulate(correct.begin(), correct.end(), 0)};
  }

  double GradientNorm() override {
    return std::sqrt(ground_.blas_.SumOfSquares(memory_.gradients, size_.num_values));
  }

  void Update(const OptimizerStep& step) override {
    if (size_.optimizer == Optimizer::kAdamW) {
      AdamW(ground_.queue_, step, size_.num_values, memory_.gradients, memory_.values,
            memory_.moments, memory_.moments + size_.num_values);
    } else {
      Qpola(ground_.queue_, step, tensors_, memory_.gradients, memory_.values);
    }
    Write({}, size_.num_values, memory_.gradients);
    Wait();
  }

  std::vector<float> ReadGradients() override { return Read(memory_.gradients, size_.num_values); }

  TrainerState ReadState() override {
    return {{size_.pairs, Read(memory_.values, size_.num_values)},
            Read(memory_.moments, NumMoments())};
  }

 private:
  size_t NumMoments() const {
    return size_.optimizer == Optimizer::kAdamW ? 2 * size_.num_values : 0;
  }

  // QPOLA's groups start anew with each.
  void ListTensors() {
    std::vector<int64_t> starts = {static_cast<int64_t>(size_.num_values)};
    for (const LoraPair& pair : size_.pairs) {
      if (pair.rank == 0) continue;
      starts.push_back(pair.a);
      starts.push_back(pair.b);
    }
    std::ranges::sort(starts);
    tensors_ = {static_cast<int>(starts.size()) - 1, 0, memory_.tensor_starts};
    for (int i = 0; i < tensors_.num_tensors; ++i)
      tensors_.max_count = std::max(tensors_.max_count, starts[i + 1] - starts[i]);
    Write(starts, starts.size(), memory_.tensor_starts);
  }

  // No values stand for zeros.
  template <typename T>
  void Write(std::span<const std::type_identity_t<T>> values, size_t count, T* device) {
    const size_t bytes = count * sizeof(T);
    Check(values.empty()
              ? cudaMemsetAsync(device, 0, bytes, stream_)
              : cudaMemcpyAsync(device, values.data(), bytes, cudaMemcpyHostToDevice, stream_),
          "writing a trainer's state");
  }

  // In small parts, between which the steps' own copies get their turn.
  template <typename T>
  std::vector<T> Read(const T* device, size_t count) const {
    constexpr size_t kPart = size_t{1} << 20;
    std::vector<T> host(count);
    for (size_t first = 0; first < count; first += kPart) {
      Check(
          cudaMemcpyAsync(&host[first], device + first, std::min(kPart, count - first) * sizeof(T),
                          cudaMemcpyDeviceToHost, side_stream_.get()),
          "reading a trainer's state");
    }
    Check(cudaStreamSynchronize(side_stream_.get()), "reading a trainer's state");
    return host;
  }

  void Wait() const { Check(cudaStreamSynchronize(stream_), "training"); }

  const TrainingGround& ground_;
  cudaStream_t stream_;
  const TrainerSize size_;
  const TrainerMemory memory_;
  const Stream side_stream_ = MakeSideStream();
  const Event start_ = MakeEvent(cudaEventDefault);
  const Event end_ = MakeEvent(cudaEventDefault);
  double seconds_per_work_;
  TensorTable tensors_;

  std::optional<PassRunner> runner_;
  std::span<const PassRunner::Piece> pieces_;  // Those that are left.
  int num_labelled_ = 0;
};

TrainingGround::TrainingGround(const Program& program, const Placements& placements,
                               const Queue& queue, const BackendOptions& options,
                               int64_t spare_bytes)
    : queue_(queue),
      model_(Freeze(program, placements, constants_)),
      blas_(queue.stream),
      bytes_(ChooseTrainingBytes(model_, options, spare_bytes)),
      memory_(MakeDeviceArray<uint8_t>(bytes_)) {
  WarmUp();
}

// cuBLAS loads most of itself at its first product, which would otherwise stall running streams.
void TrainingGround::WarmUp() const {
  constexpr int kSize = 256;
  const DeviceArray<uint16_t> zeros = MakeDeviceArray<uint16_t>(size_t{3} * kSize * kSize);
  const Matrix in = {zeros.get(), kSize};
  auto* sums = reinterpret_cast<float*>(in.Row(kSize));
  blas_.Multiply({{in}, Transposed(in), kSize, kSize, kSize}, in.From(kSize, 0));
  blas_.Multiply({{in}, {in}, kSize, kSize, kSize}, in.From(kSize, 0));
  blas_.Multiply({Transposed(in), {in}, kSize, kSize, kSize}, sums);
  blas_.SumOfSquares(sums, kSize);
}

std::unique_ptr<Trainer> TrainingGround::MakeTrainer(const TrainerState& state,
                                                     const TrainerOptions& options) {
  return std::make_unique<DeviceTrainer>(*this, state, options);
}

}  // namespace nibble::cuda
