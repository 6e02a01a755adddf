// The Hopper linear kernel, for one row as for thousands.
//
//   producer warp    bulk copies -> [ tokens | weights of tile 0 | tile 1 | ... ] x stages
//   warpgroup t      expands tile t's weights into registers, the first operand of wgmma
//   cluster          its blocks split the inputs, and add their sums through shared memory
//
// With few rows a step is a stream of weights, and what loses time is the gap between kernels. So
// the producer fills the stages with weights before it waits for the previous kernel, and admits
// the next kernel as soon as it has asked for its own last weights.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/expand.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace nibble::cuda {
namespace {

constexpr int kWarpgroupSize = 128;

// Up to 16 tokens, two blocks of 17 warps fit an SM: this kernel's and the next one's.
constexpr int MaxRegisters(int tokens) {
  if (tokens <= 32) return tokens <= 16 ? 56 : 72;
  return tokens <= 128 ? 96 : 168;
}

// From 128 tokens on, the producer is a whole warpgroup, which gives its registers to the others.
constexpr bool SharesRegisters(int tokens) { return tokens >= 128; }

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// A position in the ring of stages, and the barriers that guard each stage.
struct Ring {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t lap = 0;  // Its parity.

  __device__ uint32_t Filled(int i) const { return barriers + i * 16; }
  __device__ uint32_t Drained(int i) const { return barriers + i * 16 + 8; }
  __device__ void Advance() {
    if (++stage < stages) return;
    stage = 0;
    lap ^= 1;
  }
};

// One block's share of the product. Grid: splits, runs of tokens, runs of tiles.
template <int kTokens>
struct BlockWork {
  __device__ BlockWork(const LinearParams& p, const LinearTiling& tiling)
      : first_row(blockIdx.y * kTokens),
        num_tokens(min(kTokens, p.num_rows - first_row)),
        first_tile(blockIdx.z * tiling.tiles),
        first_block(p.weights.BlocksPerTile() * blockIdx.x / gridDim.x),
        num_blocks(p.weights.BlocksPerTile() * (blockIdx.x + 1) / gridDim.x - first_block),
        weights_offset(tiling.stages * TokenTileBytes(kTokens)) {}

  int first_row;
  int num_tokens;
  int first_tile;
  int first_block;
  int num_blocks;
  int weights_offset;  // In shared memory, after the tokens of all stages.
};

// Run by one thread.
template <int kTokens, int kBlockBytes>
__device__ void Produce(const LinearParams& p, const LinearTiling& tiling,
                        const BlockWork<kTokens>& work, uint32_t shared, Ring ring) {
  // Tiles past the matrix's end are not loaded; their sums are never used.
  const int tiles = min(tiling.tiles, p.weights.NumTiles() - work.first_tile);
  const size_t tile_bytes = p.weights.BlockOffset(1, 0);
  const uint8_t* weights =
      p.weights.data + p.weights.BlockOffset(work.first_tile, work.first_block);
  const auto* tokens = static_cast<const uint16_t*>(p.in.data) +
                       p.in.Index(work.first_row, work.first_block * kBlockCols);
  const int panel_bytes = work.num_tokens * 128;

  const auto load_weights = [&](int block, int stage) {
    ArriveExpecting(ring.Filled(stage), tiles * kBlockBytes + 2 * panel_bytes);
    uint32_t to = shared + work.weights_offset + stage * tiling.tiles * kBlockBytes;
    const uint8_t* from = weights + block * kBlockBytes;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, to += kBlockBytes, from += tile_bytes) {
      if (gridDim.y == 1 && !(tiling.flags & 2)) {
        BulkCopyStreaming(to, from, kBlockBytes, ring.Filled(stage));
      } else {
        BulkCopy(to, from, kBlockBytes, ring.Filled(stage));
      }
    }
  };
  const auto load_tokens = [&](int block, int stage) {
    constexpr int kPanelSize = Activations::kPanelRows * Activations::kPanelCols;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      BulkCopy(shared + stage * TokenTileBytes(kTokens) + half * kTokens * 128,
               tokens + (2 * block + half) * kPanelSize, panel_bytes, ring.Filled(stage));
    }
  };

  const int early = min(ring.stages, work.num_blocks);
#pragma unroll 1
  for (int block = 0; block < early; ++block) load_weights(block, block);
  if (const int ahead = min(tiling.ahead, work.num_blocks - early); ahead > 0) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      BulkPrefetchToL2(weights + tile * tile_bytes + early * kBlockBytes, ahead * kBlockBytes);
    }
  }
  if (p.out.kind == LinearOutput::Kind::kResidual) {
    const int col = work.first_tile * kTileRows;
    BulkPrefetchToL2(p.out.residual.norm.gain + col,
                     min(tiles * kTileRows, p.weights.rows - col) * 4);
  }
  if (tiling.flags & 8) AdmitSuccessor();
  AwaitPredecessor();
  if (tiling.flags & 1) AdmitSuccessor();
#pragma unroll 1
  for (int block = 0; block < early; ++block) load_tokens(block, block);
#pragma unroll 1
  for (int block = early; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Drained(ring.stage), ring.lap);
    load_weights(block, ring.stage);
    load_tokens(block, ring.stage);
  }
  AdmitSuccessor();
}

// One quarter's weights are expanded while the tensor cores multiply the quarter before.
template <typename WarpStrip, typename T, int kTokens, bool kSync>
__device__ void Consume(float (&sums)[kTokens / 2], const BlockWork<kTokens>& work, int tiles,
                        const uint8_t* shared, Ring ring) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const uint8_t* weights = shared + work.weights_offset + warp / 4 * WarpStrip::kBlockBytes;
  QuarterWeights operands[2];
  int previous_stage = -1;
#pragma unroll 1
  for (int block = 0; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Filled(ring.stage), ring.lap);
    WarpStrip strip(weights + ring.stage * tiles * WarpStrip::kBlockBytes, warp % 4, lane);
    const uint32_t tile = SharedAddress(shared) + ring.stage * TokenTileBytes(kTokens);
    if constexpr (kSync) {
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        strip.Expand(quarter, operands[0]);
#pragma unroll
        for (int octet = 0; octet < kTokens / 8; ++octet) {
          uint32_t tokens[4];
          LoadTokenOctet<kTokens>(tokens, tile, octet, quarter, lane);
          Mma<T>(&sums[octet * 4], operands[0][0], tokens[0], tokens[1]);
          Mma<T>(&sums[octet * 4], operands[0][1], tokens[2], tokens[3]);
        }
      }
      __syncwarp();
      if (lane == 0) Arrive(ring.Drained(ring.stage));
    } else {
      const uint64_t tokens = SwizzledOperand(tile);
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        WgmmaWait<1>();
        if (quarter == 1 && lane == 0 && previous_stage >= 0) Arrive(ring.Drained(previous_stage));
        strip.Expand(quarter, operands[quarter % 2]);
        WgmmaFence();
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const int offset_bytes = quarter / 2 * kTokens * 128 + (quarter % 2 * 2 + step) * 32;
          Wgmma<T>(sums, operands[quarter % 2][step], tokens + offset_bytes / 16);
        }
        WgmmaCommit();
      }
      previous_stage = ring.stage;
    }
  }
  if constexpr (!kSync) {
    WgmmaWait<0>();
    PinRegisters(sums);
  }
}

// Adds up the cluster's sums, each block taking some of the tokens, and writes the output.
template <typename T, int kTokens>
__device__ void Finish(const LinearParams& p, const float (&sums)[kTokens / 2],
                       const BlockWork<kTokens>& work, int tiles, float* staged) {
  const int splits = gridDim.x;
  const int threads = tiles * kWarpgroupSize;
  const int octets = tiles * kTileRows / 8;
  const int octet = threadIdx.x % octets;
  const int row_floats = StagedRowFloats(tiles);
  const EpilogueShare share = {
      .first_row = work.first_row,
      .first_col = work.first_tile * kTileRows,
      .num_tokens = work.num_tokens,
      .octets = octets,
      .octet = octet,
      .first_token = static_cast<int>(threadIdx.x / octets * splits + blockIdx.x),
      .step = 16 * splits};
  const auto stage = [&] {
    SyncSome(1, threads);
    StageSums(sums, staged, row_floats, threadIdx.x / kWarpSize, threadIdx.x % kWarpSize);
  };

  AwaitPredecessor();
  // Many sums must leave their registers before the epilogue's loads can have them.
  if (kTokens > 16) stage();
  Epilogue<T, kTokens <= 64 ? 1 : (kTokens == 128 ? 2 : 4)> epilogue(p, share);
  if (kTokens <= 16) stage();
  if (splits == 1) {
    SyncSome(1, threads);
  } else {
    ClusterArrive();
    ClusterWait();
  }
  epilogue.Finish([&](int token) {
    const float* own = staged + token * row_floats + octet * 8;
    if (splits == 1) return Octet::Load(own);
    Octet total = {};
#pragma unroll 2
    for (int rank = 0; rank < splits; ++rank) {
      const uint32_t address = PeerAddress(SharedAddress(own), rank);
      total.Add(LoadFromPeer(address), LoadFromPeer(address + 16));
    }
    return total;
  });
  if (splits > 1) {
    // No block may end while another still reads its sums.
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    ClusterWait();
  }
}

#endif

template <typename T, int kBits, int kGroups, int kTokens, bool kSync>
__global__ void __maxnreg__(MaxRegisters(kTokens))
    HopperKernel(const __grid_constant__ LinearParams p, const LinearTiling tiling) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  using WarpStrip = Strip<T, kBits, kGroups>;
  extern __shared__ __align__(1024) uint8_t shared[];
  const BlockWork<kTokens> work(p, tiling);
  const Ring ring = {SharedAddress(shared) + PipelineBytes({kBits, kGroups}, tiling),
                     tiling.stages};
  if (threadIdx.x < tiling.stages) {
    InitBarrier(ring.Filled(threadIdx.x), 1);
    InitBarrier(ring.Drained(threadIdx.x), tiling.tiles * 4);
    FenceAsyncProxy();
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp takes one branch.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0) == tiling.tiles) {
    if constexpr (SharesRegisters(kTokens)) KeepRegisters<32>();
    if (threadIdx.x % kWarpgroupSize == 0) {
      Produce<kTokens, WarpStrip::kBlockBytes>(p, tiling, work, SharedAddress(shared), ring);
    }
  } else {
    if constexpr (SharesRegisters(kTokens)) TakeRegisters<kTokens == 128 ? 112 : 232>();
    float sums[kTokens / 2] = {};
    Consume<WarpStrip, T, kTokens, kSync>(sums, work, tiling.tiles, shared, ring);
    Finish<T>(p, sums, work, tiling.tiles, reinterpret_cast<float*>(shared));
  }
#endif
}

template <typename T, int kBits, int kGroups, int kTokens = 8>
void LaunchWithTokens(const Queue& queue, const Grid& grid, const LinearParams& params,
                      const LinearTiling& tiling) {
  if constexpr (kTokens > 256) {
    throw std::logic_error("no linear kernel has this number of tokens");
  } else {
    if constexpr (HopperHasTokens(kBits, kTokens)) {
      if (tiling.tokens == kTokens) {
        if constexpr (kTokens <= 16 && kBits == 4) {
          if (tiling.flags & 4)
            return Launch(queue, HopperKernel<T, kBits, kGroups, kTokens, true>, grid, params,
                          tiling);
        }
        return Launch(queue, HopperKernel<T, kBits, kGroups, kTokens, false>, grid, params, tiling);
      }
    }
    LaunchWithTokens<T, kBits, kGroups, kTokens * 2>(queue, grid, params, tiling);
  }
}

}  // namespace

void HopperLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const PackedMatrix& weights = params.weights;
  const Grid grid = {.blocks = dim3(tiling.splits, (params.num_rows - 1) / tiling.tokens + 1,
                                    (weights.NumTiles() - 1) / tiling.tiles + 1),
                     .threads = tiling.tiles * kWarpgroupSize +
                                (SharesRegisters(tiling.tokens) ? kWarpgroupSize : kWarpSize),
                     .shared_bytes = PipelineBytes(weights.layout, tiling) + kHopperBarrierBytes,
                     .cluster_size = tiling.splits};
  WithType(weights.type, [&]<typename T>(T) {
    WithLayout(weights.layout, [&](auto bits, auto groups) {
      LaunchWithTokens<T, decltype(bits)::value, decltype(groups)::value>(queue, grid, params,
                                                                          tiling);
    });
  });
}

}  // namespace nibble::cuda
