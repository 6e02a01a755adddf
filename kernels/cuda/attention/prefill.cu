// Flash attention over pages with mma.sync. A block takes one tile of queries for one KV head, and
// copies the next keys and values while it works on the present ones.
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kPrefillThreads = PrefillTile::kQueries / kQueriesPerWarp * kWarpSize;

template <int kDim>
struct PrefillStage {
  // Half a page for the widest heads, whose sums and queries leave few registers for scores.
  static constexpr int kKeys = kDim > 128 ? kPageSize / 2 : kPageSize;
  static constexpr int kTileBytes = kKeys * kDim * 2;
  static constexpr int kBytes = 2 * kTileBytes;

  __device__ static void Fill(const AttentionProblem& problem, const Queries& queries,
                              int first_key, uint32_t stage) {
    const int page = problem.page_tables[queries.chunk.first_table_entry + first_key / kPageSize];
    const KeyRange wanted = KeysSeen(problem.shape, queries.chunk);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const uint16_t* tile = PageTile<kDim>(problem, page, queries.kv_head, KvPart{part});
      CopyTile<kDim, kKeys, kPrefillThreads>(stage + part * kTileBytes,
                                             tile + first_key % kPageSize * kDim, threadIdx.x,
                                             first_key, wanted);
    }
    CommitCopies();
  }
};

template <typename T, int kDim>
__device__ void StorePrefill(const AttentionProblem& problem, const Queries& queries,
                             const WarpAttention<T, kDim>& attention) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = __fdividef(1, attention.softmax.Total(half));
    const int index = Lane() / 4 + 8 * half;
    const Query query = queries.At(problem, index);
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 8) {
      const float* pair = attention.sums + dim / 2 + 2 * half;
      auto* out = static_cast<uint32_t*>(queries.Output<kDim>(problem, query, dim)) + Lane() % 4;
      if (index < queries.Count(problem)) *out = PackPair<T>(pair[0] * scale, pair[1] * scale);
    }
  }
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kPrefillThreads)
    PrefillKernel(const __grid_constant__ AttentionProblem problem, const PrefillTile* tiles) {
  using Stage = PrefillStage<kDim>;
  extern __shared__ __align__(128) uint8_t prefill_stages[];

  const PrefillTile tile = tiles[blockIdx.x / problem.shape.num_kv_heads];
  Queries queries = {tile.chunk, static_cast<int>(blockIdx.x % problem.shape.num_kv_heads),
                     tile.first_query};
  const KeyRange keys = queries.KeysSeenByAny(problem, PrefillTile::kQueries);
  queries.first += Warp() * kQueriesPerWarp;
  const KeyRange unmasked = queries.KeysSeenByAll(problem, kQueriesPerWarp);
  WarpAttention<T, kDim> attention;
  attention.Start(problem, queries);

  AwaitPredecessor();
  AdmitSuccessor();
  uint32_t stage = SharedAddress(prefill_stages);
  uint32_t next_stage = stage + Stage::kBytes;
  int key = keys.begin / Stage::kKeys * Stage::kKeys;
  Stage::Fill(problem, queries, key, stage);
  attention.LoadQueries(attention.FindQueries(problem, queries));
  for (; key < keys.end; key += Stage::kKeys) {
    AwaitCopies<0>();
    __syncthreads();
    const int next_key = key + Stage::kKeys;
    if (next_key < keys.end) Stage::Fill(problem, queries, next_key, next_stage);
    attention.template Attend<Stage::kKeys>(problem, stage, stage + Stage::kTileBytes, key,
                                            key < unmasked.begin || next_key > unmasked.end,
                                            [](auto&) {});
    std::swap(stage, next_stage);
  }
  StorePrefill(problem, queries, attention);
}

}  // namespace

void PrefillAttention(const Queue& queue, const AttentionParams& params, const PrefillTile* tiles,
                      int num_tiles) {
  if (num_tiles == 0) return;
  WithTypeAndHeadDim(params, [&](auto type, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    const AttentionProblem problem(params);
    if (queue.arch == Arch::kHopper && (kDim == 64 || kDim == 128)) {
      return PrefillWithWgmma(queue, problem, tiles, num_tiles);
    }
    const Grid grid = {dim3(num_tiles * params.shape.num_kv_heads), kPrefillThreads,
                       2 * PrefillStage<kDim>::kBytes};
    Launch(queue, PrefillKernel<decltype(type), kDim>, grid, problem, tiles);
  });
}

}  // namespace nibble::cuda
