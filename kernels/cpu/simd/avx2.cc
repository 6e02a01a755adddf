// The primitives for x86-64 with AVX2, FMA and F16C. portable.cc says what each does.
#include <immintrin.h>

#include <cstring>

#include "kernels/cpu/simd/instruction_sets.h"

namespace nibble::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = kPanelRows / kLanes;
// 12 sums, 2 vectors of weights and a broadcast input fill 15 of the 16 registers.
constexpr int kFloatTilePanels = 6;
// 8 sums leave room to unpack the levels.
constexpr int kIntegerTileTokens = 4;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

F32 MulAdd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
F32 Min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
bool Any(I32 mask) { return _mm256_movemask_ps(reinterpret_cast<F32>(mask)) != 0; }

__m128i Load128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
__m256i Load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

I32 LoadU8(const uint8_t* from) {
  return reinterpret_cast<I32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

F32 LoadBF16(const void* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(Load128(from)), 16));
}

F32 LoadF16(const void* from) { return _mm256_cvtph_ps(Load128(from)); }

void StoreF16(F32 values, uint16_t* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

void StoreLowBytes(I32 values, int8_t* to) {
  const __m256i halves =
      _mm256_shuffle_epi8(reinterpret_cast<__m256i>(values), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(
      to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

__m256i BroadcastFour(const int8_t* levels) {
  int32_t word = 0;
  std::memcpy(&word, levels, sizeof(word));
  return _mm256_set1_epi32(word);
}

__m256i AddPairs(__m256i sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }

// Without this, GCC computes a block's products first and adds them last, by way of the stack.
void KeepInRegister(__m256i& sum) { asm volatile("" : "+x"(sum)); }

// Four columns of 4-bit levels. A 16-bit sum gathers 16 products of at most 15 * 127, so it need
// be widened only once a block.
template <int kTokens>
[[gnu::always_inline]] inline void AddNibbles(const uint8_t* levels, int col,
                                              const ActivationBlock* in, size_t stride,
                                              __m256i (&sums)[kTokens][kPanelVectors]) {
  __m256i weights[kPanelVectors];
#pragma GCC unroll 2
  for (int v = 0; v < kPanelVectors; ++v) {
    const __m256i bytes = Load256(levels + col / 8 * kCacheLine + v * sizeof(__m256i));
    weights[v] = (col % 8 == 0 ? bytes : _mm256_srli_epi16(bytes, 4)) & _mm256_set1_epi8(15);
  }
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
    const __m256i inputs = BroadcastFour(in[t * stride].levels + col);
#pragma GCC unroll 2
    for (int v = 0; v < kPanelVectors; ++v) {
      const __m256i products = _mm256_maddubs_epi16(weights[v], inputs);
      sums[t][v] = col == 0 ? products : _mm256_add_epi16(sums[t][v], products);
      KeepInRegister(sums[t][v]);
    }
  }
}

// Four columns of 8-bit levels. The multiplication wants one side unsigned, so the weight's sign
// moves to the input; two products of at most 128 * 127 then fit in 16 bits.
template <int kTokens>
[[gnu::always_inline]] inline void AddBytes(const uint8_t* levels, int col,
                                            const ActivationBlock* in, size_t stride,
                                            __m256i (&sums)[kTokens][kPanelVectors]) {
#pragma GCC unroll 2
  for (int v = 0; v < kPanelVectors; ++v) {
    const __m256i weights = Load256(levels + col / 4 * kCacheLine + v * sizeof(__m256i));
    const __m256i sizes = _mm256_abs_epi8(weights);
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const __m256i inputs = _mm256_sign_epi8(BroadcastFour(in[t * stride].levels + col), weights);
      const __m256i products = AddPairs(_mm256_maddubs_epi16(sizes, inputs));
      sums[t][v] = col == 0 ? products : _mm256_add_epi32(sums[t][v], products);
      KeepInRegister(sums[t][v]);
    }
  }
}

template <int kBits, int kTokens>
[[gnu::always_inline]] inline void DotBlock(const uint8_t* levels, const ActivationBlock* in,
                                            size_t stride, F32 (&dots)[kTokens][kPanelVectors]) {
  __m256i sums[kTokens][kPanelVectors] = {};
#pragma GCC unroll 8
  for (int col = 0; col < kBlockCols; col += 4) {
    if constexpr (kBits == 4) {
      AddNibbles(levels, col, in, stride, sums);
    } else {
      AddBytes(levels, col, in, stride, sums);
    }
  }
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 2
    for (int v = 0; v < kPanelVectors; ++v) {
      dots[t][v] = _mm256_cvtepi32_ps(kBits == 4 ? AddPairs(sums[t][v]) : sums[t][v]);
    }
  }
}

}  // namespace
}  // namespace nibble::cpu

#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kAvx2Kernels = MakeTable("AVX2");
