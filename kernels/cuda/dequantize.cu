#include "kernels/cuda/dequantize.h"

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {
namespace {

constexpr int kDequantizeThreads = 128;
// A thread converts the same eight columns of this many rows, so that its loads overlap.
constexpr int kRowsPerThread = 4;

// `levels` holds eight unsigned nibbles. OR-ing one into fp16's 1024 adds it, so the difference
// from the zero point is exact and the product is rounded once.
__device__ uint4 ExpandWord(uint32_t levels, uint32_t zero, half scale) {
  const half2 lifted_zero = __half2half2(__ushort_as_half(0x6400 | zero));
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t lifted = ((levels >> 8 * i & 0xFF) * 0x1001 & 0x000F000F) | 0x64006400;
    reinterpret_cast<half2&>(pairs[i]) =
        __hmul2(__hsub2(reinterpret_cast<const half2&>(lifted), lifted_zero), __half2half2(scale));
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

__global__ void __launch_bounds__(kDequantizeThreads)
    DequantizeKernel(const DequantizeInt4Params p, int blocks_across) {
  const int col = (blockIdx.x % blocks_across * kDequantizeThreads + threadIdx.x) * 8;
  const int first_row = blockIdx.x / blocks_across * kRowsPerThread;
  const int group = col / p.group_size;
  // Flipping the top bit of a signed nibble adds 8 to it, and to its zero point alike.
  const uint32_t flip = p.is_signed ? 0x88888888 : 0;
  AwaitPredecessor();
  if (col >= p.cols) return;

  uint32_t levels[kRowsPerThread];
  uint32_t zeros[kRowsPerThread];
  uint16_t scales[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const size_t row = min(first_row + i, p.rows - 1);
    levels[i] = reinterpret_cast<const uint32_t*>(p.packed)[(row * p.packed_stride + col) / 8];
    scales[i] = p.scales[row * p.scale_stride + group];
    const size_t nibble = row * p.zero_stride + group;
    zeros[i] = p.zeros != nullptr ? (p.zeros[nibble / 2] >> nibble % 2 * 4 ^ flip) & 15 : 8;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const size_t row = first_row + i;
    if (row >= p.rows) break;
    *reinterpret_cast<uint4*>(p.out + row * p.out_stride + col) =
        ExpandWord(levels[i] ^ flip, zeros[i], __ushort_as_half(scales[i]));
  }
}

}  // namespace

void DequantizeInt4(const Queue& queue, const DequantizeInt4Params& params) {
  if (params.rows == 0 || params.cols == 0) return;
  const int across = (params.cols - 1) / (8 * kDequantizeThreads) + 1;
  const int down = (params.rows - 1) / kRowsPerThread + 1;
  Launch(queue, DequantizeKernel, {dim3(across * down), kDequantizeThreads}, params, across);
}

}  // namespace nibble::cuda
