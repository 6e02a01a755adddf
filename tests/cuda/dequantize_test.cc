#include "kernels/cuda/dequantize.h"

#include "kernels/reference/linear.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/operands.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::cuda {
namespace {

using DequantizeTest = GpuTest;

TEST_F(DequantizeTest, GivesTheOraclesBits) {
  test::Random random(5);
  for (int trial = 0; trial < 24; ++trial) {
    DequantizeInt4Params params = {.rows = random.Int(1, 20),
                                   .cols = 8 * random.Int(1, 300),
                                   .group_size = 8 * random.Int(1, 20),
                                   .is_signed = trial % 2 == 1};
    const int groups = (params.cols - 1) / params.group_size + 1;
    params.out_stride = params.cols + 8 * random.Int(0, 3);
    params.packed_stride = params.cols + 8 * random.Int(0, 3);
    params.scale_stride = groups + random.Int(0, 3);
    params.zero_stride = groups + random.Int(0, 3);
    const std::vector<uint8_t> packed = random.Bytes(params.rows * params.packed_stride / 2);
    const std::vector<uint8_t> zeros = random.Bytes(params.rows * params.zero_stride / 2 + 1);
    // Any bit pattern: subnormal, infinite and NaN scales too.
    std::vector<uint16_t> scales(params.rows * params.scale_stride);
    for (uint16_t& scale : scales) scale = random.Bits();
    std::vector<uint16_t> want(params.rows * params.out_stride, 0x1234);

    Operands device(DType::kF16);
    const bool has_zeros = trial % 4 < 2;
    params.out = device.Copy(want);
    params.packed = device.Copy(packed);
    params.scales = device.Copy(scales);
    params.zeros = has_zeros ? device.Copy(zeros) : nullptr;
    DequantizeInt4(Queues()[0], params);
    const std::vector<uint16_t> got = Download(params.out, want.size());

    params.out = want.data();
    params.packed = packed.data();
    params.scales = scales.data();
    params.zeros = has_zeros ? zeros.data() : nullptr;
    reference::DequantizeInt4(params);
    EXPECT_TRUE(test::SameF16(got, want)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace nibble::cuda
