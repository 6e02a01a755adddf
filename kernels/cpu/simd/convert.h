// Activations into int8 blocks, and int4 weights into fp16.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace nibble::cpu {
namespace {

NIBBLE_INLINE float LargestMagnitude(const float* block) {
  // As integers, magnitudes keep their order and NaN is the largest.
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 magnitudes = {};
  NIBBLE_FOR(v, kBlockCols / kLanes) {
    magnitudes = larger(magnitudes, reinterpret_cast<I32>(Load(block + v * kLanes)) & 0x7FFFFFFF);
  }
  return __builtin_bit_cast(float, ReduceLanes(magnitudes, larger));
}

NIBBLE_INLINE void SetLevels(const float* in, float largest, ActivationBlock& block) {
  const F32 inverse = Splat(largest > 1e-30F ? 127 / largest : 0);
  NIBBLE_FOR(v, kBlockCols / kLanes) {
    const F32 shifted = MulAdd(Load(in + v * kLanes), inverse, Splat(kRounder));
    StoreLowBytes(reinterpret_cast<I32>(shifted), block.levels + v * kLanes);
  }
  block.scale = largest / 127;
}

NIBBLE_INLINE void SetCenterings(ActivationBlock& block) {
  I32 halves[2] = {};
  NIBBLE_FOR(v, kBlockCols / kLanes) {
    halves[2 * v * kLanes / kBlockCols] +=
        LoadI8(reinterpret_cast<const uint8_t*>(block.levels) + v * kLanes);
  }
  int pairs[2][2];
  NIBBLE_FOR(half, 2) {
    I32 sums = halves[half] + SwapLanes<1>(halves[half]);
    sums = CombineLanes<kRunCols>(sums, [](I32 a, I32 b) { return a + b; });
    NIBBLE_FOR(pair, 2) {
      pairs[half][pair] = sums[2 * pair];
      block.pair_centerings[1 + half][pair] = -32 * sums[2 * pair];
    }
    block.half_centerings[half] = block.scale * (-kMiddleLevel * (sums[0] + sums[2]));
  }
  NIBBLE_FOR(pair, 2) block.pair_centerings[0][pair] = -16 * (pairs[0][pair] + pairs[1][pair]);
  const int sum = pairs[0][0] + pairs[0][1] + pairs[1][0] + pairs[1][1];
  block.centering = block.scale * (-kMiddleLevel * sum);
}

// A block's steps make one long chain, so each goes over several blocks, which then overlap.
inline void Quantize(const float* in, int num_blocks, ActivationBlock* out) {
  constexpr int kBlocksAtOnce = 16;
  for (int first = 0; first < num_blocks; first += kBlocksAtOnce) {
    const int count = Min(kBlocksAtOnce, num_blocks - first);
    float largest[kBlocksAtOnce];
    for (int i = 0; i < count; ++i) largest[i] = LargestMagnitude(in + (first + i) * kBlockCols);
    for (int i = 0; i < count; ++i) {
      SetLevels(in + (first + i) * kBlockCols, largest[i], out[first + i]);
    }
    for (int i = 0; i < count; ++i) SetCenterings(out[first + i]);
  }
}

inline void DequantizeRow(const DequantizeInt4Params& params, int64_t row) {
  constexpr int kStep = kLanes < 8 ? kLanes : 8;  // A step must not span two groups.
  // Flipping a signed nibble's top bit adds 8 to it, which the zero point's own flip takes back.
  const uint32_t flip = params.is_signed ? 0x88888888 : 0;
  const uint8_t* packed = params.packed + row * params.packed_stride / 2;
  uint16_t* out = params.out + row * params.out_stride;
  const U32 shifts = reinterpret_cast<U32>(LaneIndices() % kStep * 4);
  for (int col = 0, group = 0; col < params.cols; ++group) {
    int zero = 8;
    if (params.zeros != nullptr) {
      const int64_t index = row * params.zero_stride + group;
      zero = (params.zeros[index / 2] ^ flip) >> (index % 2 * 4) & 15;
    }
    uint16_t copies[kLanes];
    for (uint16_t& copy : copies) copy = params.scales[row * params.scale_stride + group];
    const F32 scale = LoadF16(copies);
    for (const int end = Min(col + params.group_size, params.cols); col < end; col += kStep) {
      uint32_t word = 0;
      std::memcpy(&word, packed + col / 2, kStep / 2);
      const I32 levels = reinterpret_cast<I32>((word ^ flip) >> shifts & 15) - zero;
      uint16_t halves[kLanes];
      StoreF16(scale * ToFloat(levels), halves);
      std::memcpy(out + col, halves, kStep * sizeof(uint16_t));
    }
  }
}

}  // namespace
}  // namespace nibble::cpu
