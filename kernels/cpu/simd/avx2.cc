// The primitives for x86-64 with AVX2, FMA and F16C. portable.cc says what each does.
#include <immintrin.h>

#include "kernels/cpu/simd/instruction_sets.h"

namespace nibble::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = kPanelRows / kLanes;
// 12 sums, 2 vectors of weights and a broadcast input fill 15 of the 16 registers.
constexpr int kFloatTilePanels = 6;
// 8 partial sums leave room for 2 vectors of levels, an input and a product.
constexpr int kIntegerTileTokens = 4;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

F32 MulAdd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
F32 Min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
bool Any(I32 mask) { return _mm256_movemask_ps(reinterpret_cast<F32>(mask)) != 0; }

__m128i Load128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

I32 LoadU8(const uint8_t* from) {
  return reinterpret_cast<I32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

I32 LoadI8(const uint8_t* from) {
  return reinterpret_cast<I32>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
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

// Without this, GCC computes a block's products first and adds them last, by way of the stack.
template <typename Vector>
void Pin(Vector& value) {
  asm volatile("" : "+x"(value));
}

template <typename Vector>
__m256i Raw(Vector values) {
  return reinterpret_cast<__m256i>(values);
}

I32 AddPairs(__m256i sums, int16_t factor) {
  return reinterpret_cast<I32>(_mm256_madd_epi16(sums, _mm256_set1_epi16(factor)));
}

// The multiplier is the scarce unit and widening needs it too, so sums stay 16 bits wide over all
// their runs. 16 products of 15 * 127 fit. Those of wider levels fit once centered, as 16 of
// 16 * 127 or 8 of 32 * 127, so such a sum starts from its centering and may wrap on the way.
template <int kBits, int kRuns>
struct IntegerDot {
  static_assert(kRuns << kBits <= 256);
  static constexpr bool kCentered = kRuns << kBits == 256;
  static constexpr int kLowBit = 0;

  static U32 Prepare(U32 levels) { return levels; }
  static I32 Add(I32 partial, U32 levels, U32 inputs) {
    return reinterpret_cast<I32>(
        _mm256_add_epi16(Raw(partial), _mm256_maddubs_epi16(Raw(levels), Raw(inputs))));
  }
  static I32 Start(U32 levels, U32 inputs, U32 centering) {
    return Add(kCentered ? reinterpret_cast<I32>(centering) : I32{}, levels, inputs);
  }
  static I32 Total(I32 partial) { return AddPairs(Raw(partial), 1 << (8 - kBits)); }

  // A signed byte for each lane, as TotalTimes() takes it: in both halves, with Total()'s factor.
  static U32 LoadSteps(const uint8_t* from) {
    const U32 to_high_bytes = 0x00800080 + 0x01000100 * U32{0, 1, 2, 3, 4, 5, 6, 7};
    const __m256i bytes = _mm256_broadcastq_epi64(_mm_loadu_si64(from));
    return reinterpret_cast<U32>(
        _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, Raw(to_high_bytes)), kBits));
  }
  static I32 TotalTimes(I32 partial, U32 steps) {
    return reinterpret_cast<I32>(_mm256_madd_epi16(Raw(partial), Raw(steps)));
  }
};

// Two products of whole bytes fit in 16 bits only if the level is centered. The multiplication
// wants it unsigned, so its sign moves to the input.
template <int kRuns>
struct IntegerDot<8, kRuns> {
  static constexpr bool kCentered = true;
  static constexpr int kLowBit = 0;

  static U32 Prepare(U32 levels) { return levels ^ 0x80808080; }
  static I32 Add(I32 partial, U32 levels, U32 inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(Raw(inputs), Raw(levels));
    return partial + AddPairs(_mm256_maddubs_epi16(_mm256_abs_epi8(Raw(levels)), signed_inputs), 1);
  }
  static I32 Start(U32 levels, U32 inputs, U32 /*centering*/) { return Add(I32{}, levels, inputs); }
  static I32 Total(I32 partial) { return partial; }
};

}  // namespace
}  // namespace nibble::cpu

#include "kernels/cpu/simd/stepped_matmul.h"
#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kAvx2Kernels =
    MakeTable<SteppedTiles>("AVX2");
