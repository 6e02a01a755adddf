// How both Hopper linear kernels bring their operands into shared memory: one producer thread keeps
// a ring of stages full with bulk copies.
//
//   [ tokens of stage 0 | stage 1 | ... ][ stage 0: tile 0, tile 1, ... | stage 1 ... ][ barriers ]
//
// What loses time in a step of few rows is the gap between kernels. So the producer fills the
// stages with weights before it waits for the previous kernel, and lets the next one start at once
// to do the same.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/kernels.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

constexpr int kPanelBytes = Activations::kPanelRows * Activations::kPanelCols * 2;

// A position in the ring of stages, and the barriers that guard each stage.
struct Ring {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t lap = 0;  // Its parity.

  __device__ uint32_t Filled(int i) const { return barriers + i * 16; }
  __device__ uint32_t Drained(int i) const { return barriers + i * 16 + 8; }

  // By every thread, before a barrier. Each consumer warp arrives once to drain a stage.
  __device__ void Initialize(int consumer_warps) const {
    if (threadIdx.x >= stages) return;
    InitBarrier(Filled(threadIdx.x), 1);
    InitBarrier(Drained(threadIdx.x), consumer_warps);
    FenceAsyncProxy();
  }

  __device__ void Advance() {
    if (++stage < stages) return;
    stage = 0;
    lap ^= 1;
  }
};

// One block's share of the product. Grid: splits, runs of tokens, runs of tiles.
struct BlockWork {
  __device__ BlockWork(const LinearParams& p, const LinearTiling& tiling, int tokens)
      : first_row(blockIdx.y * tokens),
        num_tokens(min(tokens, p.num_rows - first_row)),
        first_tile(blockIdx.z * tiling.tiles),
        first_block(p.weights.BlocksPerTile() * blockIdx.x / gridDim.x),
        num_blocks(p.weights.BlocksPerTile() * (blockIdx.x + 1) / gridDim.x - first_block),
        token_bytes(TokenTileBytes(tokens)),
        weights_offset(tiling.stages * token_bytes) {}

  int first_row;
  int num_tokens;
  int first_tile;
  int first_block;
  int num_blocks;
  int token_bytes;  // Of one stage.
  int weights_offset;
};

inline dim3 HopperBlocks(const LinearParams& params, const LinearTiling& tiling) {
  return dim3(tiling.splits, (params.num_rows - 1) / tiling.tokens + 1,
              (params.weights.NumTiles() - 1) / tiling.tiles + 1);
}

// Run by one thread.
template <int kBlockBytes>
__device__ void Produce(const LinearParams& p, const LinearTiling& tiling, const BlockWork& work,
                        uint32_t shared, Ring ring) {
  // Tiles past the matrix's end are not loaded; their sums are never used.
  const int tiles = min(tiling.tiles, p.weights.NumTiles() - work.first_tile);
  const size_t tile_bytes = p.weights.BlockOffset(1, 0);
  const uint8_t* weights =
      p.weights.data + p.weights.BlockOffset(work.first_tile, work.first_block);
  const auto* panels = static_cast<const uint8_t*>(p.in.data) +
                       2 * p.in.Index(work.first_row, work.first_block * kBlockCols);
  const int line_bytes = work.num_tokens * 128;  // Of each of a block's two panels.

  const auto load_weights = [&](int block, int stage) {
    ArriveExpecting(ring.Filled(stage), tiles * kBlockBytes + 2 * line_bytes);
    uint32_t to = shared + work.weights_offset + stage * tiling.tiles * kBlockBytes;
    const uint8_t* from = weights + block * kBlockBytes;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, to += kBlockBytes, from += tile_bytes) {
      if (gridDim.y == 1) {
        BulkCopyStreaming(to, from, kBlockBytes, ring.Filled(stage));
      } else {
        BulkCopy(to, from, kBlockBytes, ring.Filled(stage));
      }
    }
  };
  const auto load_tokens = [&](int block, int stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      BulkCopy(shared + (2 * stage + half) * (work.token_bytes / 2),
               panels + (2 * block + half) * kPanelBytes, line_bytes, ring.Filled(stage));
    }
  };

  AdmitSuccessor();
  const int early = min(ring.stages, work.num_blocks);
#pragma unroll 1
  for (int block = 0; block < early; ++block) load_weights(block, block);
  if (const int ahead = min(tiling.ahead, work.num_blocks - early); ahead > 0) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile)
      PrefetchToL2(weights + tile * tile_bytes + early * kBlockBytes, ahead * kBlockBytes);
  }
  AwaitPredecessor();
#pragma unroll 1
  for (int block = 0; block < early; ++block) load_tokens(block, block);
  if (p.input_ready != nullptr && blockIdx.z == 0) StoreSignal(p.input_ready, 1);
#pragma unroll 1
  for (int block = early; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Drained(ring.stage), ring.lap);
    load_weights(block, ring.stage);
    load_tokens(block, ring.stage);
  }
}

}  // namespace nibble::cuda
