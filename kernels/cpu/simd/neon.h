// The primitives for 64-bit Arm, with or without its byte dot products. portable.cc says what each
// does.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "kernels/cpu/simd/instruction_sets.h"

namespace nibble::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = kPanelRows / kLanes;
// 24 sums, 4 vectors of weights and a broadcast input fill 29 of the 32 registers.
constexpr int kFloatTilePanels = 6;
// 16 partial sums cover the latency of four dot-product units.
constexpr int kIntegerTileTokens = 4;

using F32 = float32x4_t;
using I32 = int32x4_t;
using U32 = uint32x4_t;

inline F32 MulAdd(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
// Arm's own maximum and minimum treat NaN otherwise.
inline F32 Max(F32 a, F32 b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline F32 Min(F32 a, F32 b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline bool Any(I32 mask) { return vminvq_s32(mask) != 0; }

inline uint8x8_t LoadFourBytes(const uint8_t* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return vreinterpret_u8_u32(vdup_n_u32(word));
}

inline I32 LoadU8(const uint8_t* from) {
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(LoadFourBytes(from)))));
}

inline I32 LoadI8(const uint8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(LoadFourBytes(from)))));
}

inline uint16x4_t LoadHalves(const void* from) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from)));
}

inline F32 LoadBF16(const void* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(LoadHalves(from), 16));
}

inline F32 LoadF16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(LoadHalves(from)));
}

inline void StoreF16(F32 values, uint16_t* to) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

inline void StoreLowBytes(I32 values, int8_t* to) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(values), vdup_n_s16(0)));
  std::memcpy(to, &bytes, kLanes);
}

template <typename Vector>
void Pin(Vector& value) {
  asm volatile("" : "+w"(value));
}

template <int kBits, int kRuns>
struct IntegerDot {
  static constexpr bool kCentered = true;
  static constexpr int kLowBit = 8 - kBits;

  static U32 Prepare(U32 levels) { return levels ^ 0x80808080; }

  static I32 Add(I32 partial, U32 levels, U32 inputs) {
    const int8x16_t a = vreinterpretq_s8_u32(levels);
    const int8x16_t b = vreinterpretq_s8_u32(inputs);
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(partial, a, b);
#else
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return vpadalq_s16(partial, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
  }

  static I32 Start(U32 levels, U32 inputs, U32 /*centering*/) { return Add(I32{}, levels, inputs); }
  static I32 Total(I32 partial) { return partial; }
};

}  // namespace
}  // namespace nibble::cpu
