#include "kernels/cpu/core_speed.h"

#include <algorithm>
#include <chrono>
#include <vector>

namespace nibble::cpu {
namespace {

// The best of many short runs, since another process may interrupt any one.
double MultiplyAddsPerSecond(const KernelTable& kernels, const WeightFormat& format) {
  constexpr size_t kCols = 512;
  constexpr size_t kTokens = 12;
  constexpr int kRuns = 40;
  std::vector<uint8_t> panel(kPanelRows * kCols * sizeof(float));
  const std::vector<float> values(kTokens * kCols);
  const std::vector<ActivationBlock> blocks(kTokens * kCols / kBlockCols);
  const PackedMatrix matrix = {panel.data(), panel.size(), kPanelRows, kCols, format};
  float out[kTokens * kPanelRows];

  std::chrono::duration<double> best = std::chrono::seconds(1);
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    kernels.multiply_panel(matrix, 0, {values.data(), blocks.data(), kTokens}, out);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  // A coarse clock may not have moved.
  return kTokens * kPanelRows * kCols / std::max(best.count(), 1e-7);
}

}  // namespace

CoreSpeed MeasureCoreSpeed(const KernelTable& kernels) {
  return {.int4 = MultiplyAddsPerSecond(kernels, {4, kBlockCols, true}),
          .int8 = MultiplyAddsPerSecond(kernels, {8, kBlockCols, false}),
          .plain = MultiplyAddsPerSecond(kernels, {})};
}

}  // namespace nibble::cpu
