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
constexpr int kIntegerTileTokens = 2;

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

// The exact dot products of one block of a panel's levels with the same block of each token, which
// lie `stride` blocks apart. They stay below 2^24, so floats can sum them.
template <int kBits, int kTokens>
void DotBlock(const uint8_t* levels, const ActivationBlock* in, size_t stride,
              F32 (&dots)[kTokens][kPanelVectors]) {
  constexpr int kColsPerWord = 32 / kBits;
  std::memset(dots, 0, sizeof(dots));
  for (int col = 0; col < kBlockCols; ++col) {
    const int shift = col % 4 * 8 + col % kColsPerWord / 4 * 4;
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      U32 words;
      std::memcpy(&words, levels + col / kColsPerWord * kCacheLine + v * sizeof(U32), sizeof(U32));
      const I32 level = kBits == 4 ? reinterpret_cast<I32>(words >> shift & 15)
                                   : reinterpret_cast<I32>(words << (24 - shift)) >> 24;
      for (int t = 0; t < kTokens; ++t) {
        const auto activation = static_cast<float>(in[t * stride].levels[col]);
        dots[t][v] += __builtin_convertvector(level, F32) * activation;
      }
    }
  }
}

}  // namespace
}  // namespace nibble::cpu

#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kPortableKernels = MakeTable("portable");
