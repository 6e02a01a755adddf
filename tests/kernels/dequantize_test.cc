#include <functional>

#include "kernels/cpu/linear.h"
#include "kernels/reference/linear.h"
#include "tests/kernels/golden.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

constexpr uint16_t kUntouched = 0x1234;

void ExpectGoldenBits(const std::function<void(const DequantizeInt4Params&)>& dequantize) {
  for (const GoldenCase& golden : GoldenCases("dequantize_int4")) {
    const auto packed = golden.tensors.at("packed").ReadAll<uint8_t>();
    const auto scales = golden.tensors.at("scales").ReadAll<uint16_t>();
    const auto zeros = golden.tensors.contains("zeros")
                           ? golden.tensors.at("zeros").ReadAll<uint8_t>()
                           : std::vector<uint8_t>();
    std::vector<uint16_t> got(golden.Int("rows") * golden.Int("out_stride"), kUntouched);
    std::vector<uint16_t> want = got;
    const DequantizeInt4Params params = {.out = got.data(),
                                         .packed = packed.data(),
                                         .scales = scales.data(),
                                         .zeros = zeros.empty() ? nullptr : zeros.data(),
                                         .rows = golden.Int("rows"),
                                         .cols = golden.Int("cols"),
                                         .group_size = golden.Int("group"),
                                         .out_stride = golden.Int("out_stride"),
                                         .packed_stride = golden.Int("weight_stride"),
                                         .scale_stride = golden.Int("scale_stride"),
                                         .zero_stride = golden.Int("zero_stride"),
                                         .is_signed = golden.Int("unsigned") == 0};
    dequantize(params);
    const auto dense = golden.tensors.at("out").ReadAll<uint16_t>();
    for (size_t i = 0; i < dense.size(); ++i) {
      want[i / params.cols * params.out_stride + i % params.cols] = dense[i];
    }
    EXPECT_TRUE(SameF16(got, want)) << golden.name;
  }
}

TEST(DequantizeOracle, ReproducesTheRecordedKernel) { ExpectGoldenBits(reference::DequantizeInt4); }

using DequantizeTest = KernelTest;
NIBBLE_KERNEL_SUITE(DequantizeTest);

TEST_P(DequantizeTest, ReproducesTheRecordedKernel) {
  ExpectGoldenBits([&](const auto& params) { cpu::DequantizeInt4(context_, params); });
}

// Subnormal, infinite and NaN scales are among them.
TEST_P(DequantizeTest, MatchesTheOracleForEveryScale) {
  constexpr int kGroups = 1 << 8;
  constexpr int kCols = kGroups * 8;
  constexpr int kRows = 1 << 8;
  std::vector<uint16_t> scales;
  for (const int bits : random_.Permutation(kRows * kGroups)) scales.push_back(bits);
  const std::vector<uint8_t> packed = random_.Bytes(kRows * kCols / 2);
  const std::vector<uint8_t> zeros = random_.Bytes(kRows * (kGroups + 1) / 2);
  for (const bool is_signed : {false, true}) {
    std::vector<uint16_t> got(kRows * kCols, kUntouched);
    std::vector<uint16_t> want = got;
    DequantizeInt4Params params = {
        got.data(), packed.data(), scales.data(), zeros.data(), kRows,       kCols,
        8,          kCols,         kCols,         kGroups,      kGroups + 1, is_signed};
    cpu::DequantizeInt4(context_, params);
    params.out = want.data();
    reference::DequantizeInt4(params);
    EXPECT_TRUE(SameF16(got, want));
  }
}

}  // namespace
}  // namespace nibble::test
