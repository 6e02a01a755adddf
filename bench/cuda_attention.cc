// Times attention and sampling at the shape of Llama-3.1-8B, after checking each case against its
// oracle. An argument runs only the cases whose name contains it.
//
// Launches follow each other as a model's do, chained on Hopper, and each reads a cache of its own.
#include <cstdio>
#include <string>
#include <vector>

#include "bench/cuda_timing.h"
#include "tests/cuda/attention_case.h"
#include "tests/cuda/sampling_case.h"

namespace nibble::cuda {
namespace {

constexpr int kVocabSize = 128256;
constexpr size_t kColdBytes = size_t{200} << 20;  // Four times the H100's L2.

void Require(const testing::AssertionResult& check) {
  if (!check) throw std::runtime_error(check.message());
}

// Copies of a case's cache, enough that none is in L2 when its turn comes again.
class ColdLayers {
 public:
  explicit ColdLayers(const AttentionCase& data)
      : params_(data.params()),
        elements_(data.CacheWords()),
        count_(kColdBytes / (elements_ * sizeof(uint16_t)) + 2),
        caches_(MakeDeviceArray<uint16_t>(count_ * elements_)) {
    for (int layer = 0; layer < count_; ++layer) {
      Check(cudaMemcpy(caches_.get() + layer * elements_, params_.cache,
                       elements_ * sizeof(uint16_t), cudaMemcpyDefault),
            "copying a cache");
    }
  }

  // Runs `launch` on each in turn, and returns the time of one.
  template <typename Launch>
  double Time(cudaStream_t stream, Launch launch) const {
    return MedianMicroseconds(stream, std::max(count_, 8), [&](int call) {
      AttentionParams params = params_;
      params.cache = caches_.get() + call % count_ * elements_;
      launch(params);
    });
  }

 private:
  AttentionParams params_;
  size_t elements_;
  int count_;
  DeviceArray<uint16_t> caches_;
};

class Bench {
 public:
  Bench(std::string filter, bool fp8_cache) : filter_(std::move(filter)), fp8_cache_(fp8_cache) {
    queues_.push_back(MakeQueue(stream_.get()));
    if (queues_[0].arch != Arch::kPortable) {
      queues_.push_back({stream_.get(), Arch::kPortable, queues_[0].num_sms});
    }
  }

  void Decode(const std::string& name, const AttentionShape& shape,
              const std::vector<ChunkSize>& sizes) const {
    if (!Begin("decode " + name)) return;
    AttentionCase data(shape, DType::kF16, sizes, fp8_cache_);
    const AttentionCase::Answer answer = data.SolveSome(3);
    const ColdLayers layers(data);
    double bytes = 0;
    for (const ChunkSize& size : sizes)
      bytes += (fp8_cache_ ? 2.0 : 4.0) * size.keys * shape.num_kv_heads * shape.head_dim;
    for (const Queue& queue : queues_) {
      const auto workspace = MakeDeviceArray<char>(DecodeWorkspaceBytes(queue));
      const auto launch = [&](const AttentionParams& params) {
        DecodeAttention(queue, params, data.device_chunks(), sizes.size(), workspace.get());
      };
      launch(data.params());
      Require(data.Matches(data.TakeOutput(), answer));
      const double us = layers.Time(queue.stream, launch);
      Require(data.Matches(data.TakeOutput(), answer));
      Report(queue, us, bytes / us / 1e3, "GB/s", kH100ReadBytesPerSecond / 1e9);
    }
    std::puts("");
  }

  void Prefill(const std::string& name, const AttentionShape& shape,
               const std::vector<ChunkSize>& sizes) const {
    if (!Begin("prefill " + name)) return;
    AttentionCase data(shape, DType::kF16, sizes, fp8_cache_);
    const AttentionCase::Answer answer = data.SolveSome(6);
    const ColdLayers layers(data);
    const std::vector<PrefillTile> plan = PlanPrefill(shape, data.chunks());
    const DeviceArray<PrefillTile> tiles = Upload(plan);
    double flops = 0;  // Of the pairs that are not masked.
    for (const ChunkSize& size : sizes) {
      for (int seen = size.keys - size.rows + 1; seen <= size.keys; ++seen) {
        const int keys = shape.window > 0 ? std::min(seen, shape.window) : seen;
        flops += 4.0 * keys * shape.num_heads * shape.head_dim;
      }
    }
    for (const Queue& queue : queues_) {
      const auto launch = [&](const AttentionParams& params) {
        PrefillAttention(queue, params, tiles.get(), plan.size());
      };
      launch(data.params());
      Require(data.Matches(data.TakeOutput(), answer));
      const double us = layers.Time(queue.stream, launch);
      Require(data.Matches(data.TakeOutput(), answer));
      Report(queue, us, flops / us / 1e6, "TFLOP/s", kH100Flops / 1e12);
    }
    std::puts("");
  }

  // The logits stay in L2 if they fit, as they do when the output head has just written them.
  void Sampling(const std::string& name, int num_rows, float spread, SampleRow row) const {
    if (!Begin("sample " + std::to_string(num_rows) + " x " + name)) return;
    row.uniform = 0.37;
    SamplingCase data({test::Random(1).Normals(kVocabSize, spread)},
                      std::vector<SampleRow>(num_rows, row));
    for (const Queue& queue : queues_) {
      data.Enqueue(queue);
      Require(data.Matches(data.TakeResults(), num_rows - 1));
      const double us = MedianMicroseconds(queue.stream, 8, [&](int) { data.Enqueue(queue); });
      Report(queue, us, 4e-3 * kVocabSize * num_rows / us, "GB/s", kH100ReadBytesPerSecond / 1e9);
    }
    std::puts("");
  }

 private:
  bool Begin(std::string name) const {
    if (fp8_cache_) name = "fp8 " + name;
    if (name.find(filter_) == std::string::npos) return false;
    std::fflush(stdout);
    std::printf("%-40s", name.c_str());
    return true;
  }

  static void Report(const Queue& queue, double us, double rate, const char* unit, double limit) {
    std::printf(" | %s %7.1f us %4.0f %s %2.0f%%",
                queue.arch == Arch::kHopper ? "Hopper" : "portable", us, rate, unit,
                100 * rate / limit);
  }

  std::string filter_;
  bool fp8_cache_;
  Stream stream_ = MakeStream();
  std::vector<Queue> queues_;
};

void RunDecode(const Bench& bench, const AttentionShape& llama) {
  const std::pair<int, int> batches[] = {{1, 100},   {1, 1024},  {1, 1100},  {1, 4096},
                                         {1, 32768}, {4, 1024},  {16, 1024}, {16, 1100},
                                         {64, 1024}, {256, 100}, {256, 1024}};
  for (const auto& [count, keys] : batches) {
    bench.Decode(std::to_string(count) + " x " + std::to_string(keys), llama,
                 std::vector<ChunkSize>(count, {1, keys}));
  }
  std::vector<ChunkSize> mixed = {{1, 32768}};
  for (int i = 1; i < 64; ++i) mixed.push_back({1, 16 * i + 3});
  bench.Decode("64 mixed, 19 to 32768", llama, mixed);
  bench.Decode("1 x 1024, 8 rows", llama, {{8, 1024}});
  bench.Decode("1 x 32768, 8 rows", llama, {{8, 32768}});
  bench.Decode("1 x 1024, heads of 64", ShapeOf(32, 8, 64), {{1, 1024}});
  bench.Decode("64 x 1024, heads of 64", ShapeOf(32, 8, 64), std::vector<ChunkSize>(64, {1, 1024}));
  bench.Decode("64 x 1024, heads of 256", ShapeOf(8, 4, 256),
               std::vector<ChunkSize>(64, {1, 1024}));
}

void RunPrefill(const Bench& bench, const AttentionShape& llama) {
  for (const int rows : {512, 2048, 8192})
    bench.Prefill(std::to_string(rows), llama, {{rows, rows}});
  bench.Prefill("512 after 7168", llama, {{512, 7680}});
  bench.Prefill("16 x 100", llama, std::vector<ChunkSize>(16, {100, 100}));
  bench.Prefill("8192, window 4096, 32 x 64", ShapeOf(32, 32, 64, 4096), {{8192, 8192}});
  bench.Prefill("2048, heads of 256", ShapeOf(8, 4, 256), {{2048, 2048}});
}

void RunSampling(const Bench& bench) {
  const SampleRow nucleus = {.temperature = 0.8, .top_p = 0.9};
  for (const int rows : {1, 16, 256}) {
    bench.Sampling("greedy", rows, 4, {});
    bench.Sampling("greedy, 20 logprobs", rows, 4, {.num_top_logprobs = 20});
    bench.Sampling("temperature", rows, 4, {.temperature = 0.8});
    bench.Sampling("top-p, peaked", rows, 4, nucleus);
    bench.Sampling("top-p, flat", rows, 0.1, nucleus);
    bench.Sampling("top-p, all equal", rows, 0, nucleus);
    bench.Sampling("top-k and top-p", rows, 4, {.temperature = 0.8, .top_p = 0.9, .top_k = 40});
  }
}

}  // namespace
}  // namespace nibble::cuda

int main(int argc, char** argv) try {
  const std::string filter = argc > 1 ? argv[1] : "";
  const nibble::AttentionShape llama = nibble::cuda::ShapeOf(32, 8, 128);
  for (const bool fp8_cache : {false, true}) {
    const nibble::cuda::Bench bench(filter, fp8_cache);
    nibble::cuda::RunDecode(bench, llama);
    nibble::cuda::RunPrefill(bench, llama);
    if (!fp8_cache) nibble::cuda::RunSampling(bench);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "failed: %s\n", error.what());
  return 1;
}
