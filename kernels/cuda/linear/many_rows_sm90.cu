// The Hopper linear kernel for many rows. Each warpgroup expands one tile's weights into
// registers, where they are the first operand of wgmma; the tokens are the second, in shared
// memory. The blocks of a cluster split the inputs, and read each other's sums at the end.
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/expand.cuh"
#include "kernels/cuda/linear/pipeline_sm90.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace nibble::cuda {
namespace {

constexpr int kWarpgroupSize = 128;

// What lets an SM hold 20 and 12 warps.
constexpr int MaxRegisters(int tokens) { return tokens <= 128 ? 96 : 168; }

// From 128 tokens on, the producer is a whole warpgroup, which gives its registers to the others.
constexpr bool SharesRegisters(int tokens) { return tokens >= 128; }

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// One quarter's weights are expanded while the tensor cores multiply the quarter before.
template <typename WarpStrip, typename T, int kTokens>
__device__ void Consume(float (&sums)[kTokens / 2], const BlockWork& work, int tiles,
                        const uint8_t* shared, Ring ring) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const uint8_t* weights = shared + work.weights_offset + warp / 4 * WarpStrip::kBlockBytes;
  QuarterWeights operands[2];
  int previous_stage = -1;
#pragma unroll 1
  for (int block = 0; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Filled(ring.stage), ring.lap);
    const WarpStrip strip(weights + ring.stage * tiles * WarpStrip::kBlockBytes, warp % 4, lane);
    const uint64_t tokens =
        SwizzledOperand(SharedAddress(shared) + ring.stage * TokenTileBytes(kTokens));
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
  WgmmaWait<0>();
  PinRegisters(sums);
}

// Adds up the cluster's sums, each block taking some of the tokens, and writes the output.
template <typename T, int kTokens>
__device__ void Finish(const LinearParams& p, const float (&sums)[kTokens / 2],
                       const BlockWork& work, int tiles, float* staged) {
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

  SyncSome(1, threads);
  StageSums(sums, staged, row_floats, threadIdx.x / kWarpSize, threadIdx.x % kWarpSize);
  // Arriving waits for this thread's loads, so it comes before the epilogue starts any.
  if (splits > 1) ClusterArrive();
  Epilogue<T, kTokens == 64 ? 2 : 4> epilogue(p, share);
  if (splits == 1) {
    SyncSome(1, threads);
  } else {
    ClusterWait();
  }
  epilogue.Finish([&](int token) {
    const float* own = staged + token * row_floats + octet * 8;
    if (splits == 1) return Octet::Load(own);
    Octet total = {};
#pragma unroll 2
    for (int rank = 0; rank < splits; ++rank) {
      const uint32_t address = PeerAddress(SharedAddress(own), rank);
      const float4 low = LoadFromPeer(address);
      const float4 high = LoadFromPeer(address + 16);
      total = total + Octet{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    }
    return total;
  });
  if (splits > 1) {
    // No block may end while another still reads its sums.
    ClusterArriveRelaxed();
    ClusterWait();
  }
}

#endif

template <typename T, typename L, int kTokens>
__global__ void __maxnreg__(MaxRegisters(kTokens))
    ManyRowsKernel(const __grid_constant__ LinearParams p, const LinearTiling tiling) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  using WarpStrip = Strip<T, L>;
  extern __shared__ __align__(1024) uint8_t shared[];
  const BlockWork work(p, tiling, kTokens);
  constexpr BlockLayout kLayout = L::kValue;
  const Ring ring = {SharedAddress(shared) + PipelineBytes(kLayout, tiling), tiling.stages};
  ring.Initialize(tiling.tiles * 4);
  __syncthreads();

  // The shuffle tells the compiler that the whole warp takes one branch.
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0) == tiling.tiles) {
    if constexpr (SharesRegisters(kTokens)) KeepRegisters<32>();
    if (threadIdx.x % kWarpgroupSize == 0) {
      Produce<WarpStrip::kBlockBytes>(p, tiling, work, SharedAddress(shared), ring);
    }
  } else {
    if constexpr (SharesRegisters(kTokens)) TakeRegisters<kTokens == 128 ? 112 : 232>();
    AwaitPredecessor();
    float sums[kTokens / 2] = {};
    Consume<WarpStrip, T, kTokens>(sums, work, tiling.tiles, shared, ring);
    Finish<T, kTokens>(p, sums, work, tiling.tiles, reinterpret_cast<float*>(shared));
  }
#endif
}

template <typename T, typename L, int kTokens = 64>
void LaunchWithTokens(const Queue& queue, const Grid& grid, const LinearParams& params,
                      const LinearTiling& tiling) {
  if constexpr (kTokens > 256) {
    throw std::logic_error("no linear kernel has this number of tokens");
  } else {
    if constexpr (HasManyRowsKernel(L::kValue.bits, kTokens)) {
      if (tiling.tokens == kTokens) {
        return Launch(queue, ManyRowsKernel<T, L, kTokens>, grid, params, tiling);
      }
    }
    LaunchWithTokens<T, L, kTokens * 2>(queue, grid, params, tiling);
  }
}

}  // namespace

void ManyRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const PackedMatrix& weights = params.weights;
  const Grid grid = {.blocks = HopperBlocks(params, tiling),
                     .threads = tiling.tiles * kWarpgroupSize +
                                (SharesRegisters(tiling.tokens) ? kWarpgroupSize : kWarpSize),
                     .shared_bytes = HopperSharedBytes(weights.layout, tiling),
                     .cluster_size = tiling.splits};
  WithType(weights.type, [&]<typename T>(T) {
    WithLayout(weights.layout,
               [&]<typename L>(L) { LaunchWithTokens<T, L>(queue, grid, params, tiling); });
  });
}

}  // namespace nibble::cuda
