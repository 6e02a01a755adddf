// The portable linear kernel: cp.async into a ring of stages, and mma.sync. Each of four warps
// takes two strips and all of the block's tokens, so that a fragment of activations is used twice.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/epilogue.cuh"
#include "kernels/cuda/linear/expand.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowFloats = StagedRowFloats(kPortableTiles);
constexpr int kOctets = kPortableTiles * kTileRows / 8;

__device__ inline void CopyTogether(uint32_t to, const void* from, int bytes) {
  for (int offset = threadIdx.x * 16; offset < bytes; offset += kThreads * 16) {
    CopyAsync(to + offset, static_cast<const uint8_t*>(from) + offset);
  }
}

// Loads the second operand of mma.sync for 8 tokens and one quarter, from a tile of `kTokens`
// tokens by 128 columns that is laid out as two panels of Activations.
template <int kTokens>
__device__ inline void LoadTokenOctet(uint32_t (&out)[4], uint32_t tile, int octet, int quarter,
                                      int lane) {
  const int line = quarter / 2 * kTokens + octet * 8 + lane % 8;
  const int piece = (quarter % 2 * 4 + lane / 8) ^ (lane % 8);
  LoadMatrices(out, tile + line * 128 + piece * 16);
}

// Publishes this block's staged sums. Returns true in the last block of those that share the
// outputs, whose staged sums then hold the total, added in a fixed order.
__device__ bool MergeSplits(const LinearWorkspace& workspace, float* staged, int num_tokens) {
  const int group = blockIdx.z * gridDim.y + blockIdx.y;
  const auto partial = [&](int split) {
    const size_t block = group * gridDim.x + split;
    return reinterpret_cast<float4*>(workspace.partial_sums + block * workspace.kSumsPerBlock);
  };
  const auto local = [&](int i) -> float4& {
    return reinterpret_cast<float4*>(staged + i / (2 * kOctets) * kRowFloats)[i % (2 * kOctets)];
  };
  const int count = num_tokens * 2 * kOctets;
  for (int i = threadIdx.x; i < count; i += kThreads) partial(blockIdx.x)[i] = local(i);
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicAdd(&workspace.counters[group], 1) == gridDim.x - 1;
  if (!__syncthreads_or(last)) return false;
  __threadfence();
  if (threadIdx.x == 0) workspace.counters[group] = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    float4 sum = {};
#pragma unroll 4
    for (int split = 0; split < gridDim.x; ++split) {
      const float4 part = __ldcg(partial(split) + i);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    local(i) = sum;
  }
  __syncthreads();
  return true;
}

// Grid: splits, runs of tokens, pairs of tiles.
template <typename T, typename L, int kTokens>
__global__ void __launch_bounds__(kThreads) PortableKernel(const __grid_constant__ LinearParams p) {
  using WarpStrip = Strip<T, L>;
  constexpr int kStages = PortableStages(L::kValue, kTokens);
  constexpr int kStageBytes = StageBytes(L::kValue, kTokens, kPortableTiles);
  extern __shared__ __align__(128) uint8_t shared[];

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int first_row = blockIdx.y * kTokens;
  const int num_tokens = min(kTokens, p.num_rows - first_row);
  const int begin = p.weights.BlocksPerTile() * blockIdx.x / gridDim.x;
  const int count = p.weights.BlocksPerTile() * (blockIdx.x + 1) / gridDim.x - begin;

  const auto start_loading = [&](int i) {
    const uint32_t stage = SharedAddress(shared) + i % kStages * kStageBytes;
    for (int half = 0; half < 2; ++half) {
      const int tile = min(blockIdx.z * kPortableTiles + half, p.weights.NumTiles() - 1);
      CopyTogether(stage + TokenTileBytes(kTokens) + half * WarpStrip::kBlockBytes,
                   p.weights.data + p.weights.BlockOffset(tile, begin + i), WarpStrip::kBlockBytes);
      const int col = (begin + i) * kBlockCols + half * Activations::kPanelCols;
      CopyTogether(stage + half * kTokens * 128,
                   static_cast<const T*>(p.in.data) + p.in.Index(first_row, col), num_tokens * 128);
    }
  };

  float sums[2][kTokens / 2] = {};
#pragma unroll 1
  for (int i = 1 - kStages; i < count; ++i) {
    AwaitCopies<kStages - 2>();
    __syncthreads();
    if (i + kStages - 1 < count) start_loading(i + kStages - 1);
    CommitCopies();
    if (i < 0) continue;

    const uint8_t* stage = shared + i % kStages * kStageBytes;
    const uint8_t* block = stage + TokenTileBytes(kTokens) + warp / 2 * WarpStrip::kBlockBytes;
    WarpStrip strips[2] = {{block, warp % 2 * 2, lane}, {block, warp % 2 * 2 + 1, lane}};
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      QuarterWeights weights[2];
      strips[0].Expand(quarter, weights[0]);
      strips[1].Expand(quarter, weights[1]);
#pragma unroll
      for (int octet = 0; octet < kTokens / 8; ++octet) {
        uint32_t tokens[4];
        LoadTokenOctet<kTokens>(tokens, SharedAddress(stage), octet, quarter, lane);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int step = j / 2;
          Mma<T>(&sums[j % 2][octet * 4], weights[j % 2][step], tokens[2 * step],
                 tokens[2 * step + 1]);
        }
      }
    }
  }

  auto* staged = reinterpret_cast<float*>(shared);
  __syncthreads();
  StageSums(sums[0], staged, kRowFloats, warp * 2, lane);
  StageSums(sums[1], staged, kRowFloats, warp * 2 + 1, lane);
  __syncthreads();
  if (gridDim.x > 1 && !MergeSplits(p.workspace, staged, num_tokens)) return;

  const int octet = threadIdx.x % kOctets;
  const EpilogueShare share = {.first_row = first_row,
                               .first_col = static_cast<int>(blockIdx.z) * kOctets * 8,
                               .num_tokens = num_tokens,
                               .octets = kOctets,
                               .octet = octet,
                               .first_token = static_cast<int>(threadIdx.x) / kOctets,
                               .step = kThreads / kOctets};
  Epilogue<T, 1>(p, share).Finish(
      [&](int token) { return Octet::Load(staged + token * kRowFloats + octet * 8); });
}

}  // namespace

void PortableLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const PackedMatrix& weights = params.weights;
  const Grid grid = {.blocks = dim3(tiling.splits, (params.num_rows - 1) / tiling.tokens + 1,
                                    (weights.NumTiles() - 1) / kPortableTiles + 1),
                     .threads = kThreads,
                     .shared_bytes = PipelineBytes(weights.layout, tiling)};
  WithType(weights.type, [&]<typename T>(T) {
    WithLayout(weights.layout, [&]<typename L>(L) {
      Launch(queue, tiling.tokens == 16 ? PortableKernel<T, L, 16> : PortableKernel<T, L, 64>, grid,
             params);
    });
  });
}

}  // namespace nibble::cuda
