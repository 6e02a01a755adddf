// Products of one panel of floating-point weights with some tokens. Every sum takes its columns in
// order, whatever the tile.
#pragma once

#include "kernels/cpu/simd/tile.h"

namespace nibble::cpu {
namespace {

// Each token's row takes an address register, so tiles stop at 12 even where more sums would fit.
constexpr int kPlainTileTokens = kFloatTilePanels < 12 ? kFloatTilePanels : 12;
// Widened to floats, this many columns take half of the first-level cache.
constexpr int kChunkCols = 256;

// Weights that come from memory.
template <DType kType>
struct StreamedColumns {
  const uint8_t* first;

  NIBBLE_INLINE F32 Get(size_t col, int vector) const {
    const uint8_t* at = first + (col * kPanelVectors + vector) * kVectorBytes<kType>;
    if (vector == 0) FetchInTwoSteps(at);
    return LoadTyped<kType>(at);
  }
};

struct WidenedColumns {
  F32 (*columns)[kPanelVectors];

  NIBBLE_INLINE F32 Get(size_t col, int vector) const { return columns[col][vector]; }
};

// Leaves whatever is read of `from` in `to`.
template <DType kType>
struct WideningColumns {
  StreamedColumns<kType> from;
  WidenedColumns to;

  NIBBLE_INLINE F32 Get(size_t col, int vector) const {
    return to.columns[col][vector] = from.Get(col, vector);
  }
};

// Adds the products of `count` columns to `out`. Tokens lie `stride` floats apart.
template <int kTokens, typename Columns>
[[gnu::noinline]] void AddColumns(const Columns weights, size_t count, const float* in,
                                  size_t stride, float* out) {
  Tile<F32, kTokens> sums;
  LoadTile(out, sums);
  for (size_t col = 0; col < count; ++col) {
    F32 column[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) column[v] = weights.Get(col, v);
    NIBBLE_FOR_TILE(t, v)
      Pin(sums[t][v] = MulAdd(column[v], Splat(in[t * stride + col]), sums[t][v]));
  }
  StoreTile(sums, out);
}

// Whole tiles go a chunk of columns at a time, and the first widens the chunk for the others.
template <DType kType>
void MultiplyPlain(const uint8_t* panel, const float* in, size_t cols, int num_tokens, float* out) {
  constexpr int kTokens = kPlainTileTokens;
  const int tiled = num_tokens / kTokens * kTokens;
  alignas(kCacheLine) F32 chunk[kChunkCols][kPanelVectors];
  std::memset(out, 0, sizeof(float) * num_tokens * kPanelRows);
  for (size_t col = 0; col < cols && tiled > 0; col += kChunkCols) {
    const int count = Min(kChunkCols, static_cast<int>(cols - col));
    const uint8_t* first = panel + col * kPanelVectors * kVectorBytes<kType>;
    AddColumns<kTokens>(WideningColumns<kType>{{first}, {chunk}}, count, in + col, cols, out);
    for (int token = kTokens; token < tiled; token += kTokens) {
      AddColumns<kTokens>(WidenedColumns{chunk}, count, in + token * cols + col, cols,
                          out + token * kPanelRows);
    }
  }
  // The rest is one tile. Every further one would read the panel again while memory stands idle.
  ForEachTile<kTokens - 1>(tiled, num_tokens, [&]<int kSize>(int first, Count<kSize>) {
    AddColumns<kSize>(StreamedColumns<kType>{panel}, cols, in + first * cols, cols,
                      out + first * kPanelRows);
  });
}

}  // namespace
}  // namespace nibble::cpu
