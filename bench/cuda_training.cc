// Times the kernels of training, after checking each case against its oracle. An argument runs only
// the cases whose name contains it.
//
// Attention reuses its operands, as its peer in training_peers.py does, and counts the operations
// of unmasked pairs: two products forward and five backward. The other cases far exceed L2, and
// count each tensor once for each read or write that it needs. To be quick, the checks look at a
// few rows of each result; tests/cuda looks at all.
#include <cstdio>
#include <string>
#include <vector>

#include "bench/cuda_timing.h"
#include "kernels/cuda/training/optimizers.h"
#include "tests/cuda/training_cases.h"
#include "tests/support/optimizer_cases.h"

namespace nibble::cuda {
namespace {

constexpr int64_t kNumParameters = 1 << 26;
constexpr int kCheckedParameters = 1 << 16;

void Require(const testing::AssertionResult& check) {
  if (!check) throw std::runtime_error(check.message());
}

// kNumParameters on the device: the kCheckedParameters of `pattern`, over and over.
template <typename T>
DeviceArray<T> Repeated(const std::vector<T>& pattern) {
  const size_t size = pattern.size() * (kNumParameters / kCheckedParameters);
  DeviceArray<T> array = MakeDeviceArray<T>(size);
  const auto copy = [&](const T* from, size_t count, size_t to) {
    Check(cudaMemcpy(array.get() + to, from, count * sizeof(T), cudaMemcpyDefault), "a copy");
  };
  copy(pattern.data(), pattern.size(), 0);
  for (size_t filled = pattern.size(); filled < size; filled *= 2) {
    copy(array.get(), filled, filled);
  }
  return array;
}

double UnmaskedPairs(const AttentionShape& shape, const std::vector<int>& lengths) {
  double pairs = 0;
  for (const int length : lengths) {
    for (int i = 0; i < length; ++i) {
      const int begin = shape.window > 0 ? std::max(i - shape.window + 1, 0) : 0;
      pairs += (shape.causal ? i + 1 : length) - begin;
    }
  }
  return pairs * shape.num_heads;
}

class TrainingBench {
 public:
  explicit TrainingBench(std::string filter) : filter_(std::move(filter)) {
    if (best_.arch != Arch::kPortable) queues_.push_back({best_.stream, Arch::kPortable});
  }

  void Attention(const std::string& name, AttentionShape shape,
                 const std::vector<int>& lengths) const {
    if (!Begin("attention " + name)) return;
    shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
    const double product_flops = 2 * UnmaskedPairs(shape, lengths) * shape.head_dim;
    for (const Queue& queue : queues_) {
      const DenseAttentionCase data(shape, lengths);
      data.Forward(queue);
      data.Backward(queue);
      Require(data.Matches(lengths.size() - 1, 4));
      const double forward = Time([&] { data.Forward(queue); });
      const double backward = Time([&] { data.Backward(queue); });
      std::printf(" | %s forward %6.1f us %3.0f TFLOP/s, backward %6.1f us %3.0f TFLOP/s",
                  NameOf(queue), forward, 2e-6 * product_flops / forward, backward,
                  5e-6 * product_flops / backward);
    }
    std::puts("");
  }

  void Loss(const std::string& name, const LossLayout& layout) const {
    if (!Begin("cross-entropy " + name)) return;
    for (const Queue& queue : queues_) {
      const CrossEntropyCase data(layout);
      CrossEntropy(queue, data.params());
      for (const int row : {0, 3, layout.rows - 1}) Require(data.Matches(row));
      Report(queue, (layout.has_incoming ? 6.0 : 4.0) * layout.rows * layout.vocab,
             Time([&] { CrossEntropy(queue, data.params()); }));
    }
    std::puts("");
  }

  void QpolaStep(int type_index) const {
    if (!Begin(std::string("QPOLA 2^26 ") + test::kParameterTypeNames[type_index])) return;
    const auto type = static_cast<ParameterType>(type_index);
    test::Random random(1);
    const test::QpolaCase data = test::QpolaCase::Typical(type, kCheckedParameters, random);
    const DeviceArray<uint8_t> gradients = Repeated(data.gradients);
    const DeviceArray<uint8_t> values = Repeated(data.values);
    const auto launch = [&] {
      Qpola(best_, data.step, type, kNumParameters, gradients.get(), values.get());
    };
    launch();
    Require(data.Matches(Download(values.get(), data.values.size())));
    Report(best_, 3.0 * kNumParameters * FormatOf(type).bytes, Time(launch));
    std::puts("");
  }

  void AdamWStep() const {
    if (!Begin("AdamW 2^26")) return;
    test::Random random(1);
    const test::AdamWCase data = test::AdamWCase::Typical(kCheckedParameters, random);
    const DeviceArray<float> gradients = Repeated(data.gradients);
    const DeviceArray<float> values = Repeated(data.state.values);
    const DeviceArray<float> first = Repeated(data.state.first_moments);
    const DeviceArray<float> second = Repeated(data.state.second_moments);
    const auto launch = [&] {
      AdamW(best_, data.step, kNumParameters, gradients.get(), values.get(), first.get(),
            second.get());
    };
    const auto end_of = [](const DeviceArray<float>& array) {
      return Download(array.get() + kNumParameters - kCheckedParameters, kCheckedParameters);
    };
    launch();
    Require(data.Matches({end_of(values), end_of(first), end_of(second)}));
    Report(best_, 7.0 * kNumParameters * sizeof(float), Time(launch));
    std::puts("");
  }

 private:
  bool Begin(const std::string& name) const {
    if (name.find(filter_) == std::string::npos) return false;
    std::fflush(stdout);
    std::printf("%-44s", name.c_str());
    return true;
  }

  template <typename Launch>
  double Time(Launch launch) const {
    return MedianMicroseconds(best_.stream, 4, [&](int /*call*/) { launch(); });
  }

  static const char* NameOf(const Queue& queue) {
    return queue.arch == Arch::kHopper ? "Hopper" : "portable";
  }

  static void Report(const Queue& queue, double bytes, double us) {
    std::printf(" | %s %6.1f us %4.0f GB/s %2.0f%%", NameOf(queue), us, bytes / us / 1e3,
                1e8 * bytes / us / kH100ReadBytesPerSecond);
  }

  std::string filter_;
  Stream stream_ = MakeStream();
  Queue best_ = MakeQueue(stream_.get());
  std::vector<Queue> queues_ = {best_};
};

void RunAttention(const TrainingBench& bench) {
  const AttentionShape llama = {32, 8, 128};
  const std::pair<int, int> batches[] = {{1, 1024}, {4, 1024}, {8, 1024}, {32, 128}, {1, 8192}};
  for (const auto& [count, length] : batches) {
    bench.Attention(std::to_string(count) + " x " + std::to_string(length), llama,
                    std::vector<int>(count, length));
  }
  const std::vector<int> four(4, 1024);
  bench.Attention("6 ragged, 37 to 1500", llama, {1500, 37, 700, 260, 999, 600});
  bench.Attention("4 x 1024, not causal", {32, 8, 128, 1, 0, false}, four);
  bench.Attention("1 x 4096, window 512", {32, 8, 128, 1, 512}, {4096});
  bench.Attention("4 x 1024, heads of 64", {32, 8, 64}, four);
  bench.Attention("4 x 1024, heads of 96", {32, 32, 96}, four);
  bench.Attention("4 x 1024, heads of 256", {8, 4, 256}, four);
}

void RunLosses(const TrainingBench& bench) {
  bench.Loss("8192 x 50257", {.rows = 8192, .vocab = 50257});
  bench.Loss("8192 x 50257, incoming", {.rows = 8192, .vocab = 50257, .has_incoming = true});
  bench.Loss("1024 x 128256, in place", {.rows = 1024, .vocab = 128256, .in_place = true});
  bench.Loss("1024 x 262144, in place", {.rows = 1024, .vocab = 262144, .in_place = true});
}

}  // namespace
}  // namespace nibble::cuda

int main(int argc, char** argv) try {
  const nibble::cuda::TrainingBench bench(argc > 1 ? argv[1] : "");
  nibble::cuda::RunAttention(bench);
  nibble::cuda::RunLosses(bench);
  for (int type = 0; type < std::ssize(nibble::kQpolaFormats); ++type) bench.QpolaStep(type);
  bench.AdamWStep();
} catch (const std::exception& error) {
  std::fprintf(stderr, "failed: %s\n", error.what());
  return 1;
}
