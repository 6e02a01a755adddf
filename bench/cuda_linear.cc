// Checks, then times, the linear kernels on one layer of Llama-3.1-8B's shape, and dequantization.
//
//   bench_cuda_linear [portable]
#include <cstdio>
#include <numeric>
#include <string_view>

#include "bench/cuda_layer.h"
#include "kernels/cuda/dequantize.h"
#include "kernels/reference/linear.h"
#include "tests/support/compare.h"

namespace nibble::cuda {
namespace {

void Require(const testing::AssertionResult& result) {
  if (!result) throw std::runtime_error(std::string("wrong result: ") + result.message());
}

// The oracle is too slow for a whole layer, so it checks the last row at a hundred outputs.
void CheckLinear(const Queue& queue, const BenchLayers& layers, int linear, int rows) {
  LinearParams params = layers.params(linear);
  const int outputs = params.weights.rows;
  const auto out = MakeDeviceArray<float>(static_cast<size_t>(rows) * outputs, 0xFF);
  params.num_rows = rows;
  params.out = FloatOutput{out.get(), outputs};
  Linear(queue, params);
  const std::vector<float> sums = Download(&out[static_cast<size_t>(rows - 1) * outputs], outputs);
  const std::vector<float> in = Operands(DType::kBF16).Read(params.in, rows);
  const float* last_row = &in[in.size() - params.in.cols];
  std::vector<float> got;
  std::vector<float> want;
  for (int output = outputs - 1; output >= 0; output -= outputs / 100 + 1) {
    const std::vector<float> weights = reference::WeightRow(layers.source(linear), output);
    got.push_back(sums[output]);
    want.push_back(std::inner_product(weights.begin(), weights.end(), last_row, 0.0));
  }
  Require(test::AllClose(got, want, 1e-2));
}

void TimeLinears(const Queue& queue, int group_size) {
  const BenchLayers layers(queue, {4, group_size, true, DType::kBF16});
  double weights = 0;
  double bytes = 0;
  for (int i = 0; i < BenchLayers::kLinears; ++i) {
    weights += static_cast<double>(layers.source(i).rows()) * layers.source(i).cols();
    bytes += layers.params(i).weights.Bytes();
  }
  std::printf("One layer's linears, int4 in groups of %d\n%6s %9s %9s\n", group_size, "rows", "us",
              "of limit");
  for (const int rows : {1, 4, 8, 12, 16, 32, 64, 128, 256, 512, 2048}) {
    for (int i = 0; i < BenchLayers::kLinears; ++i) CheckLinear(queue, layers, i, rows);
    const double time = layers.Microseconds(rows);
    const double limit =
        1e6 * std::max(bytes / kH100ReadBytesPerSecond, 2 * weights * rows / kH100Flops);
    std::printf("%6d %9.1f %8.0f%%\n", rows, time, 100 * limit / time);
  }
}

void TimeDequantize(const Queue& queue) {
  constexpr int kRows = 14336;
  constexpr int kCols = 4096;
  constexpr int kGroups = kCols / 128;
  test::Random random(4);
  const std::vector<uint8_t> packed = random.Bytes(size_t{kRows} * kCols / 2);
  const std::vector<uint8_t> zeros = random.Bytes(kRows * kGroups / 2);
  std::vector<uint16_t> scales(size_t{kRows} * kGroups);
  for (uint16_t& scale : scales) scale = FloatToF16(random.Normal());
  std::vector<uint16_t> want(size_t{kRows} * kCols);
  const DequantizeInt4Params host = {want.data(), packed.data(), scales.data(), zeros.data(),
                                     kRows,       kCols,         128,           kCols,
                                     kCols,       kGroups,       kGroups};
  reference::DequantizeInt4(host);

  Operands device(DType::kF16);
  std::vector<DequantizeInt4Params> copies(4, host);
  for (DequantizeInt4Params& copy : copies) {
    copy.out = device.Filled<uint16_t>(want.size(), 0xFF);
    copy.packed = device.Copy(packed);
    copy.scales = device.Copy(scales);
    copy.zeros = device.Copy(zeros);
  }
  DequantizeInt4(queue, copies[0]);
  Require(test::SameF16(Download(copies[0].out, want.size()), want));
  const double time = MedianMicroseconds(
      queue.stream, 8, [&](int call) { DequantizeInt4(queue, copies[call % copies.size()]); });
  const double bytes = 2.0 * (want.size() + scales.size()) + packed.size() + zeros.size();
  std::printf("Dequantize %d x %d: %.1f us, %.0f GB/s\n", kRows, kCols, time, bytes / time / 1e3);
}

}  // namespace
}  // namespace nibble::cuda

int main(int argc, char** argv) try {
  namespace cuda = nibble::cuda;
  const cuda::Stream stream = cuda::MakeStream();
  cuda::Queue queue = cuda::MakeQueue(stream.get());
  if (argc > 1 && std::string_view(argv[1]) == "portable") queue.arch = cuda::Arch::kPortable;
  cuda::TimeDequantize(queue);
  for (const int group_size : {128, 32}) cuda::TimeLinears(queue, group_size);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
