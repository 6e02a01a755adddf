// The primitives for x86-64 with AVX-512 and its byte dot products (VNNI). portable.cc says what
// each does.

// GCC 12 warns of the undefined vectors that its own intrinsics pass around.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels/cpu/simd/instruction_sets.h"

namespace nibble::cpu {
namespace {

constexpr int kLanes = 16;
constexpr int kPanelVectors = kPanelRows / kLanes;
// 24 sums leave 8 of the 32 registers for operands.
constexpr int kFloatTilePanels = 24;
// Two dot products start each cycle and take four, so 8 partial sums keep both units busy.
constexpr int kIntegerTileTokens = 8;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector>
__m512i Raw(Vector values) {
  return reinterpret_cast<__m512i>(values);
}

F32 MulAdd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
F32 Max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
F32 Min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
bool Any(I32 mask) { return _mm512_test_epi32_mask(Raw(mask), Raw(mask)) != 0; }

I32 LoadU8(const uint8_t* from) {
  return reinterpret_cast<I32>(_mm512_cvtepu8_epi32(_mm_loadu_epi8(from)));
}

I32 LoadI8(const uint8_t* from) {
  return reinterpret_cast<I32>(_mm512_cvtepi8_epi32(_mm_loadu_epi8(from)));
}

F32 LoadBF16(const void* from) {
  return _mm512_castsi512_ps(
      _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(from)), 16));
}

F32 LoadF16(const void* from) { return _mm512_cvtph_ps(_mm256_loadu_epi16(from)); }

void StoreF16(F32 values, uint16_t* to) {
  _mm256_storeu_epi16(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

void StoreLowBytes(I32 values, int8_t* to) {
  _mm_storeu_epi8(to, _mm512_cvtepi32_epi8(Raw(values)));
}

template <typename Vector>
void Pin(Vector& value) {
  asm volatile("" : "+v"(value));
}

template <int kBits, int kRuns>
struct IntegerDot {
  static constexpr bool kCentered = false;
  static constexpr int kLowBit = 8 - kBits;

  static U32 Prepare(U32 levels) { return levels; }

  // The instruction broadcasts a run as it loads it. From the intrinsic GCC makes two or three.
  static I32 Add(I32 partial, U32 levels, const int8_t* inputs) {
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(partial)
        : "v"(levels), "m"(*reinterpret_cast<const int8_t(*)[kRunCols]>(inputs)));
    return partial;
  }

  static I32 Start(U32 levels, const int8_t* inputs, U32 /*centering*/) {
    return Add(I32{}, levels, inputs);
  }

  static I32 Total(I32 partial) { return partial; }
};

}  // namespace
}  // namespace nibble::cpu

#include "kernels/cpu/simd/amx.h"
#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kAvx512Kernels = MakeTable("AVX512");
constinit const nibble::cpu::KernelTable nibble::cpu::kAmxKernels = MakeTable<AmxTiles>("AMX");
