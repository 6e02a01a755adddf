// The linear kernels behind Linear, and the shared memory that each needs.
#pragma once

#include <algorithm>

#include "kernels/cuda/linear/linear.h"

namespace nibble::cuda {

// Four floats of padding spread the sums of neighbouring tokens over the banks.
constexpr int StagedRowFloats(int tiles) { return tiles * kTileRows + 4; }

constexpr int TokenTileBytes(int tokens) { return tokens * kBlockCols * 2; }

constexpr int StageBytes(const BlockLayout& layout, int tokens, int tiles) {
  return TokenTileBytes(tokens) + tiles * layout.Bytes();
}

// The stages are reused to stage the sums.
constexpr int PipelineBytes(const BlockLayout& layout, const LinearTiling& tiling) {
  return std::max(tiling.stages * StageBytes(layout, tiling.tokens, tiling.tiles),
                  tiling.tokens * StagedRowFloats(tiling.tiles) * 4);
}

// The portable kernel has two tiles and 16 or 64 tokens, and as many stages as suit two blocks to
// an SM.
constexpr int kPortableTiles = 2;
constexpr int PortableStages(const BlockLayout& layout, int tokens) {
  return std::clamp(50 * 1024 / StageBytes(layout, tokens, kPortableTiles), 2, 4);
}
void PortableLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

// The Hopper kernels have at least 2 stages.
constexpr int kMaxHopperSplits = 8;
constexpr int kMaxHopperStages = 32;
constexpr int kHopperSharedBytes = 227 * 1024;

// For few rows there are 1 or 2 tiles, and `tokens` is the number of rows up to 8, else 16 or 32.
// The wider weights, which are not what speed is sought with, get fewer variants here and below.
constexpr int kMaxFewRows = 32;
constexpr int MaxFewRows(const BlockLayout& layout) { return layout.bits < 8 ? kMaxFewRows : 16; }
void FewRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

// For many rows there are 1 to 4 tiles (2 at 256 tokens; not 3 with a ResidualOutput).
constexpr bool HasManyRowsKernel(int bits, int tokens) {
  return tokens == 64 || tokens == 128 || (tokens == 256 && bits == 16);
}
void ManyRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

// With few rows there is a warp for each strip. Each of its lanes has two tokens of every eight,
// which the blocks of a cluster take turns to finish, and for each turn room for two sums from
// every block.
constexpr int FewRowsConsumers(const LinearTiling& tiling) {
  return tiling.tiles * kTileRows / kStripRows * 32;
}
constexpr int MailboxBytes(const LinearTiling& tiling) {
  const int turns = (std::max(tiling.tokens, 8) / 4 - 1) / tiling.splits + 1;
  return turns * tiling.splits * FewRowsConsumers(tiling) * 8;
}

constexpr int HopperSharedBytes(const BlockLayout& layout, const LinearTiling& tiling) {
  const int barrier_bytes = (tiling.stages + 1) * 16;
  if (tiling.tokens > kMaxFewRows) return PipelineBytes(layout, tiling) + barrier_bytes;
  return tiling.stages * StageBytes(layout, tiling.tokens, tiling.tiles) + MailboxBytes(tiling) +
         barrier_bytes;
}

}  // namespace nibble::cuda
