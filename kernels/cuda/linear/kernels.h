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

// The Hopper kernels have 1 to 8 splits and 2 to 32 stages. For few rows, `tokens` is their number.
constexpr int kMaxFewRows = 16;
constexpr int kFewRowsTiles = 2;
constexpr int kMaxHopperStages = 32;
constexpr int kHopperSharedBytes = 227 * 1024;
void FewRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

// For many rows there are 1 to 4 tiles (2 at 256 tokens; not 3 with a ResidualOutput). The wider
// weights, which are not what speed is sought with, get fewer variants.
constexpr bool HasManyRowsKernel(int bits, int tokens) {
  return tokens == 64 || tokens == 128 || (tokens == 32 && bits == 4) ||
         (tokens == 256 && bits == 16);
}
void ManyRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

// Where the first block of a cluster receives the others' sums, with few rows.
constexpr int MailboxBytes(const LinearTiling& tiling) {
  return (tiling.splits - 1) * tiling.tiles * kTileRows * (tiling.tokens <= 8 ? 8 : 16) * 4;
}

constexpr int HopperSharedBytes(const BlockLayout& layout, const LinearTiling& tiling) {
  const int barrier_bytes = (tiling.stages + 1) * 16;
  if (tiling.tokens > kMaxFewRows) return PipelineBytes(layout, tiling) + barrier_bytes;
  return tiling.stages * StageBytes(layout, tiling.tokens, tiling.tiles) + MailboxBytes(tiling) +
         barrier_bytes;
}

}  // namespace nibble::cuda
