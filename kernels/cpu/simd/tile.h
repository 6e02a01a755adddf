// The sums that a matrix product keeps in registers, and their way to and from memory.
#pragma once

#include "kernels/cpu/simd/fetch.h"

namespace nibble::cpu {
namespace {

// A value for each of some tokens and each row of a panel.
template <typename Vector, int kTokens>
using Tile = Vector[kTokens][kPanelVectors];

#define NIBBLE_FOR_TILE(t, v) \
  NIBBLE_FOR(t, kTokens)      \
    NIBBLE_FOR(v, kPanelVectors)

template <int kTokens>
NIBBLE_INLINE void LoadTile(const float* from, Tile<F32, kTokens>& sums) {
  NIBBLE_FOR_TILE(t, v) sums[t][v] = Load(from + t * kPanelRows + v * kLanes);
}

template <int kTokens>
NIBBLE_INLINE void StoreTile(const Tile<F32, kTokens>& sums, float* out) {
  NIBBLE_FOR_TILE(t, v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
}

inline void StorePanel(const float* results, int num_tokens, int count, bool adds, size_t stride,
                       float* out) {
  for (int token = 0; token < num_tokens; ++token, results += kPanelRows, out += stride) {
    FetchForWriting(out + kPanelRows);  // For the next panel.
    ForEachVector(count, [=](int i, int lanes) {
      const F32 values = Load(results + i);
      StoreSome(adds ? LoadSome(out + i, lanes) + values : values, lanes, out + i);
    });
  }
}

}  // namespace
}  // namespace nibble::cpu
