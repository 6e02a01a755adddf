// Checks the CPU kernels against their oracles, then times them on the shapes of SmolLM2 with
// operands that come from memory.
//
//   bench_cpu_kernels [threads] [instruction set, or "fastest"] [linear | attention | sampling]
#include <strings.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "bench/cpu_timing.h"
#include "engine/backend/cpu/host_limits.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/linear_backward.h"
#include "kernels/cpu/packed_weights.h"
#include "kernels/cpu/sampler.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/linear.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::bench {
namespace {

// Copies of an operand are used in turn, and together take this much.
constexpr size_t kColdBytes = size_t{256} << 20;

void Require(const testing::AssertionResult& check) {
  if (!check) throw std::runtime_error(std::string("wrong result: ") + check.message());
}

template <typename T>
struct ColdCopies {
  ColdCopies(const T* original, size_t elements)
      : size(elements),
        count(std::max<size_t>(kColdBytes / sizeof(T) / size, 1)),
        memory(cpu::MapArray<T>(count * size)) {
    for (size_t i = 0; i < count; ++i) std::copy_n(original, size, &memory[i * size]);
  }
  T* Next() { return &memory[turn++ % count * size]; }

  size_t size;
  size_t count;
  cpu::MappedArray<T> memory;
  size_t turn = 0;
};

class KernelBench {
 public:
  KernelBench(int num_threads, const cpu::KernelTable& kernels)
      : pool_(num_threads),
        context_{kernels, pool_},
        timer_(num_threads),
        bandwidth_(MeasureReadBandwidth(pool_, timer_)) {}

  void Linear(const WeightFormat& format, size_t rows, size_t cols) {
    constexpr int kMostTokens = 192;
    const test::RandomWeights source(rows, cols, format, 1);
    const WeightSource* sources[] = {&source};
    const cpu::PackedWeights packed(pool_, sources);
    cpu::PackedMatrix matrix = packed.Of(source);
    ColdCopies<uint8_t> copies(matrix.data, cpu::PackedWeights::SizeBytes(sources));
    const double packing = Best(3, [&] { const cpu::PackedWeights again(pool_, sources); });
    std::printf("%s, %zu x %zu, packed at %.2f GB/s\n", test::FormatName(format).c_str(), rows,
                cols, copies.size / packing / 1e9);

    const std::vector<float> in = random_.Normals(kMostTokens * cols);
    std::vector<cpu::ActivationBlock> blocks(in.size() / cpu::kBlockCols);
    context_.kernels.quantize(in.data(), static_cast<int>(blocks.size()), blocks.data());
    const auto out = cpu::MapArray<float>(kMostTokens * rows);
    const cpu::Projection projection[] = {{.affine = {&matrix}, .out = out.get()}};
    const std::vector<float> want = reference::Linear(source, {in.data(), cols});
    for (const int tokens : {1, 2, 4, 16, kMostTokens}) {
      const auto run = [&] {
        matrix.data = copies.Next();
        cpu::Linear(context_, projection, {in.data(), blocks.data(), tokens});
      };
      run();
      Require(test::AllClose({out.get(), rows}, want, format.quantized() ? 1e-2 : 1e-5));
      Report("  tokens " + std::to_string(tokens), Best(4 + 40 / tokens, run), copies.size,
             rows * cols * tokens);
    }
    LinearBackward(source, matrix, copies);
  }

  void LinearBackward(const WeightSource& source, cpu::PackedMatrix matrix,
                      ColdCopies<uint8_t>& copies) {
    constexpr int kTokens = 96;
    const std::vector<float> gradients = random_.Normals(kTokens * source.rows());
    std::vector<float> want(source.cols());
    for (int row = 0; row < source.rows(); ++row) {
      const std::vector<float> weights = reference::WeightRow(source, row);
      for (size_t col = 0; col < want.size(); ++col) want[col] += gradients[row] * weights[col];
    }
    std::vector<float> sums(kTokens * want.size());
    const auto run = [&] {
      matrix.data = copies.Next();
      cpu::LinearBackward(context_, {&matrix, {}, kTokens, gradients.data(), sums.data()});
    };
    run();
    Require(test::AllClose({sums.data(), want.size()}, want, 1e-5));
    Report("  tokens 96, backward", Best(4, run), copies.size, sums.size() * source.rows());
  }

  void Attention(const AttentionShape& shape, int num_rows, int num_keys) {
    const size_t q_width = static_cast<size_t>(shape.num_heads) * shape.head_dim;
    const size_t kv_width = static_cast<size_t>(shape.num_kv_heads) * shape.head_dim;
    const std::vector<float> queries = random_.Normals(num_rows * q_width);
    const std::vector<float> keys = random_.Normals(num_keys * kv_width, 1, DType::kF16);
    const std::vector<float> values = random_.Normals(keys.size(), 1, DType::kF16);
    const std::vector<int32_t> table = random_.Permutation(num_keys / cpu::kPageSize);
    const size_t stride = cpu::PageElements(shape);
    std::vector<uint16_t> pages(table.size() * stride);
    for (int i = 0; i < num_keys; ++i) {
      cpu::AppendToCache(context_.kernels, shape, {pages.data(), stride}, table.data(), i,
                         &keys[i * kv_width], &values[i * kv_width]);
    }
    ColdCopies<uint16_t> copies(pages.data(), pages.size());

    cpu::PagedAttention attention(context_, num_rows * shape.num_heads);
    const AttentionChunk chunk[] = {{0, num_rows, num_keys, 0}};
    std::vector<float> out(queries.size());
    const auto run = [&] {
      attention.Run({shape,
                     {copies.Next(), stride},
                     chunk,
                     table.data(),
                     nullptr,
                     queries.data(),
                     out.data()});
    };
    run();
    Require(test::AllClose(
        std::span(out).last(q_width),
        reference::Attention(shape, std::span(queries).last(q_width), keys, values), 1e-5));
    Report("attention " + std::to_string(shape.num_heads) + "/" +
               std::to_string(shape.num_kv_heads) + ", " + std::to_string(num_rows) + " x " +
               std::to_string(num_keys),
           timer_.Median(num_rows > 1 ? 5 : 51, run), pages.size() * sizeof(uint16_t),
           2 * q_width * num_rows * (num_keys - num_rows / 2));
  }

  void Sampling(const char* name, const SampleRow& row) {
    const std::vector<float> logits = random_.Normals(49152, 4);
    cpu::Sampler sampler(context_.kernels, static_cast<int>(logits.size()));
    const auto run = [&] { return sampler.Sample(logits.data(), row, {}); };
    Require(test::IsAcceptableSample(run(), logits, row));
    std::printf("%-34s %9.1f us\n", name, 1e6 * timer_.Median(21, run));
  }

 private:
  template <typename Work>
  double Best(int repeats, const Work& work) const {
    double best = timer_.Once(work);
    for (int i = 1; i < repeats; ++i) best = std::min(best, timer_.Once(work));
    return best;
  }

  void Report(const std::string& name, double seconds, size_t bytes, size_t multiply_adds) const {
    std::printf("%-34s %9.1f us  %5.1f GB/s  %3.0f%% of the bandwidth  %6.1f GOP/s\n", name.c_str(),
                1e6 * seconds, bytes / seconds / 1e9, 100 * bytes / seconds / bandwidth_,
                2e-9 * multiply_adds / seconds);
  }

  cpu::ThreadPool pool_;
  const cpu::Context context_;
  Timer timer_;
  double bandwidth_;
  test::Random random_{1};
};

const cpu::KernelTable& KernelsNamed(const std::string& name) {
  for (const cpu::KernelTable* kernels : cpu::SupportedKernels()) {
    if (name == "fastest" || strcasecmp(name.c_str(), kernels->name) == 0) return *kernels;
  }
  throw std::runtime_error("this CPU has no instruction set called " + name);
}

void TimeLinears(KernelBench& bench) {
  const WeightFormat q5_0 = {5, 32};
  const WeightFormat q4_k = {.bits = 4, .group_size = 32, .has_offsets = true, .two_level = true};
  const WeightFormat q6_k = {.bits = 6, .group_size = 16, .two_level = true};
  const WeightFormat q4_0 = {4, 32};
  const WeightFormat q8_0 = {8, 32};
  const WeightFormat bf16 = {.type = DType::kBF16};
  for (const WeightFormat& format : {q4_0, {4, 32, true}, q5_0, q8_0, bf16}) {
    bench.Linear(format, 2560, 960);
  }
  for (const WeightFormat& format : {q4_k, q6_k}) bench.Linear(format, 2048, 2048);
  bench.Linear(q4_0, 1024, 8192);
}

void TimeAttention(KernelBench& bench) {
  bench.Attention({15, 5, 64, 0.125F}, 1, 4096);
  bench.Attention({32, 32, 64, 0.125F}, 1, 1024);
  bench.Attention({15, 5, 64, 0.125F}, 128, 2048);
}

void TimeSampling(KernelBench& bench) {
  bench.Sampling("greedy", {});
  bench.Sampling("temperature", {.temperature = 0.7F, .uniform = 0.5F});
  bench.Sampling("top-k 50", {.temperature = 0.7F, .top_k = 50, .uniform = 0.5F});
  bench.Sampling("top-p 0.9", {.temperature = 0.7F, .top_p = 0.9F, .uniform = 0.5F});
  bench.Sampling("greedy with 20 log-probabilities", {.num_top_logprobs = 20});
}

void Run(const std::vector<std::string>& args) {
  KernelBench bench(args.empty() ? cpu::UsableThreads() : std::max(std::stoi(args[0]), 1),
                    KernelsNamed(args.size() > 1 ? args[1] : "fastest"));
  const auto wanted = [&](const char* part) { return args.size() < 3 || args[2] == part; };
  if (wanted("linear")) TimeLinears(bench);
  if (wanted("attention")) TimeAttention(bench);
  if (wanted("sampling")) TimeSampling(bench);
}

}  // namespace
}  // namespace nibble::bench

int main(int argc, char** argv) try {
  nibble::bench::Run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
