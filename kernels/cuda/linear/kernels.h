// The two linear kernels behind Linear, and the shared memory that each needs.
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

// The Hopper kernel has 1 to 4 tiles (2 at 256 tokens) and 1 to 8 splits. It is compiled for these
// numbers of tokens; the wider weights, which are not what speed is sought with, get fewer.
constexpr bool HopperHasTokens(int bits, int tokens) {
  if (tokens == 16 || tokens == 64 || tokens == 128) return true;
  return tokens == 256 ? bits != 8 : bits == 4 && (tokens == 8 || tokens == 32);
}
constexpr int kMaxHopperStages = 32;
constexpr int kHopperBarrierBytes = 2 * kMaxHopperStages * 8;
void HopperLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

}  // namespace nibble::cuda
