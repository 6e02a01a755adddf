// Converting the cache's 8-bit floats in registers.
#pragma once

#include "kernels/cuda/attention/fp8.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

__device__ inline uint32_t PackFp8Pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return FloatToFp8(low) | FloatToFp8(high) << 8;
#endif
}

// Bytes kLow and kHigh of `bytes` as a pair of T, exactly. NaN reads as 480, so that whatever a
// page holds beyond its tokens is cancelled by a weight of zero.
template <typename T, int kLow, int kHigh>
__device__ inline uint32_t ExpandFp8Pair(uint32_t bytes) {
  uint32_t pair;  // Each half is a byte, its sign extended.
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(pair)
      : "r"(bytes), "n"(0x8080 | kHigh * 0x1100 | kLow * 0x11));
  // The multiplication moves the exponent's bias from 7 to T's and normalizes subnormals.
  if constexpr (kIsHalf<T>) {
    pair = pair << 7 & 0xBF80BF80;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));  // 2^8
  } else {
    pair = pair << 4 & 0x87F087F0;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7B807B80), "r"(0x80008000));  // 2^120
  }
  return pair;
}

template <typename T>
__device__ inline uint4 ExpandFp8Octet(uint32_t low, uint32_t high) {
  return {ExpandFp8Pair<T, 0, 1>(low), ExpandFp8Pair<T, 2, 3>(low), ExpandFp8Pair<T, 0, 1>(high),
          ExpandFp8Pair<T, 2, 3>(high)};
}

}  // namespace nibble::cuda
