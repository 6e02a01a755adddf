// The primitives in the compiler's own vector types, for any CPU. They also say what every other
// instruction set must supply.
#include <cstring>

#include "kernels/cpu/simd/instruction_sets.h"

namespace nibble::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = kPanelRows / kLanes;
// Tile sizes: the panels of float sums that fit in registers, and the tokens of an integer tile.
constexpr int kFloatTilePanels = 2;
constexpr int kIntegerTileTokens = 1;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));

F32 MulAdd(F32 a, F32 b, F32 c) { return a * b + c; }

// Both give `b` when either is NaN.
F32 Max(F32 a, F32 b) { return a > b ? a : b; }
F32 Min(F32 a, F32 b) { return a < b ? a : b; }

bool Any(I32 mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// Loads of one narrow element a lane.
I32 LoadU8(const uint8_t* from) { return I32{from[0], from[1], from[2], from[3]}; }
I32 LoadI8(const uint8_t* from) { return (LoadU8(from) ^ 128) - 128; }

U32 LoadU16(const void* from) {
  uint16_t __attribute__((vector_size(2 * kLanes))) halves;
  std::memcpy(&halves, from, sizeof(halves));
  return __builtin_convertvector(halves, U32);
}

F32 LoadBF16(const void* from) { return reinterpret_cast<F32>(LoadU16(from) << 16); }

// As F16ToFloat.
F32 LoadF16(const void* from) {
  const U32 bits = LoadU16(from);
  const U32 body = (bits & 0x7FFF) << 13;
  const U32 finite = reinterpret_cast<U32>(reinterpret_cast<F32>(body) * 0x1p112F);
  return reinterpret_cast<F32>((bits & 0x8000) << 16 |
                               (body >= 0x7C00 << 13 ? body | 0x7F800000 : finite));
}

void StoreF16(F32 values, uint16_t* to) {
  for (int i = 0; i < kLanes; ++i) to[i] = FloatToF16(values[i]);
}

void StoreLowBytes(I32 values, int8_t* to) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(values[i]);
}

// Keeps the compiler from moving the work that makes `value`, where its own order is slower.
template <typename Vector>
void Pin(Vector& /*value*/) {}

// Exact dot products over kRuns runs. Each lane has a run of one row's levels and a run of one
// token's activations.
template <int kBits, int kRuns>
struct IntegerDot {
  // Whether a level counts less kMiddleLevel.
  static constexpr bool kCentered = true;

  // From a level in each byte, from this bit up, to what Add() takes.
  static constexpr int kLowBit = 8 - kBits;
  static U32 Prepare(U32 levels) { return levels ^ 0x80808080; }

  static I32 Add(I32 partial, U32 levels, U32 inputs) {
    using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
    const auto even = [](U32 bytes) { return reinterpret_cast<I16>(bytes << 8) >> 8; };
    const auto odd = [](U32 bytes) { return reinterpret_cast<I16>(bytes) >> 8; };
    const auto pairs =
        reinterpret_cast<U32>(even(levels) * even(inputs) + odd(levels) * odd(inputs));
    return partial + (reinterpret_cast<I32>(pairs << 16) >> 16) +
           (reinterpret_cast<I32>(pairs) >> 16);
  }

  // The first run. `centering` is from ActivationBlock::pair_centerings, for sums that need it.
  static I32 Start(U32 levels, U32 inputs, U32 /*centering*/) { return Add(I32{}, levels, inputs); }

  // The value of a partial sum, with levels counted as if shifted to the top of their bytes.
  static I32 Total(I32 partial) { return partial; }
};

}  // namespace
}  // namespace nibble::cpu

#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kPortableKernels = MakeTable("portable");
