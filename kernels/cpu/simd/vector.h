// Helpers that every kernel shares, built on the including file's primitives.
#pragma once

#include <cstring>

// Arrays of vectors live in registers only when the loops over them are unrolled and inlined.
#define NIBBLE_UNROLL _Pragma("GCC unroll 16")
#define NIBBLE_INLINE [[gnu::always_inline]] inline
// A lambda would do, but GCC inlines it too late to keep what it captures out of memory.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define NIBBLE_FOR(index, count) NIBBLE_UNROLL for (int index = 0; index < (count); ++index)

namespace nibble::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.442695041F;
// Adding this to a small float rounds it to an integer, which the sum's low bits then hold.
constexpr float kRounder = 0x1.8p23F;

inline int Min(int a, int b) { return a < b ? a : b; }
inline int Max(int a, int b) { return a > b ? a : b; }

inline F32 Splat(float value) { return value - F32{}; }
inline F32 ToFloat(I32 values) { return __builtin_convertvector(values, F32); }

inline I32 LaneIndices() {
  I32 indices = {};
  NIBBLE_UNROLL
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

inline F32 Load(const void* from) {
  F32 values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

inline void Store(F32 values, float* to) { std::memcpy(to, &values, sizeof(values)); }

template <DType kType>
constexpr int kVectorBytes = kType == DType::kF32 ? 4 * kLanes : 2 * kLanes;

template <DType kType>
NIBBLE_INLINE F32 LoadTyped(const void* from) {
  if constexpr (kType == DType::kF32) return Load(from);
  return kType == DType::kF16 ? LoadF16(from) : LoadBF16(from);
}

// A vector of an array that may end within it.
NIBBLE_INLINE F32 LoadSome(const float* from, int count, float filler = 0) {
  if (count == kLanes) return Load(from);
  F32 values = Splat(filler);
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

NIBBLE_INLINE void StoreSome(F32 values, int count, float* to) {
  std::memcpy(to, &values, count * sizeof(float));
}

// Calls body(index, lanes) for each vector of an array.
template <typename Body>
[[gnu::flatten]] NIBBLE_INLINE void ForEachVector(int count, Body body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

template <int kCount>
struct Count {
  static constexpr int kValue = kCount;
};

// Covers [begin, end) with calls body(first, Count<size>), as many as can be of size kLargest.
template <int kLargest, typename Body>
NIBBLE_INLINE void ForEachTile(int begin, int end, Body body) {
  for (; begin + kLargest <= end; begin += kLargest) body(begin, Count<kLargest>{});
  if constexpr (kLargest > 1) ForEachTile<kLargest - 1>(begin, end, body);
}

// Exchanges the lanes that are kWidth apart, a power of two. Only a constant makes it one shuffle.
template <int kWidth, typename Vector>
NIBBLE_INLINE Vector SwapLanes(Vector values) {
  Vector swapped = {};
  NIBBLE_FOR(i, kLanes) swapped[i] = values[i ^ kWidth];
  return swapped;
}

// Combines each lane with all that are a multiple of kWidth away.
template <int kWidth, typename Vector, typename Combine>
NIBBLE_INLINE Vector CombineLanes(Vector values, Combine combine) {
  if constexpr (kWidth < kLanes) {
    return CombineLanes<2 * kWidth>(combine(values, SwapLanes<kWidth>(values)), combine);
  } else {
    return values;
  }
}

template <typename Vector, typename Combine>
NIBBLE_INLINE auto ReduceLanes(Vector values, Combine combine) {
  return CombineLanes<1>(values, combine)[0];
}

inline float SumOfLanes(F32 values) {
  return ReduceLanes(values, [](F32 a, F32 b) { return a + b; });
}

inline float MaxOfLanes(F32 values) {
  return ReduceLanes(values, [](F32 a, F32 b) { return Max(a, b); });
}

// 2^x for x up to 127, within 2e-7. Exactly 1 at 0, and 0 below -100, which keeps slow subnormal
// numbers out of the sums that follow. NaN stays NaN.
NIBBLE_INLINE F32 Exp2(F32 x) {
  const F32 shifted = x + kRounder;
  const F32 fraction = x - (shifted - kRounder);
  // The Taylor series: term k is ln(2)^k / k!.
  F32 series = Splat(1.540353039e-4F);
  series = MulAdd(series, fraction, Splat(1.333355815e-3F));
  series = MulAdd(series, fraction, Splat(9.618129108e-3F));
  series = MulAdd(series, fraction, Splat(5.550410866e-2F));
  series = MulAdd(series, fraction, Splat(2.402265070e-1F));
  series = MulAdd(series, fraction, Splat(6.931471806e-1F));
  series = MulAdd(series, fraction, Splat(1));
  const F32 power = reinterpret_cast<F32>((reinterpret_cast<U32>(shifted) + 127) << 23);
  return x < -100 ? F32{} : series * power;
}

}  // namespace
}  // namespace nibble::cpu
