// Flash attention over pages with mma.sync. A block takes one tile of queries for one KV head, and
// copies the next keys and values while it works on the present ones. Those of an fp8 cache land
// behind the two stages, and each thread expands into a stage the pieces that it copied.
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
  static constexpr int kFp8Bytes = kBytes / 2;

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

  __device__ static void FetchFp8(const AttentionProblem& problem, const Queries& queries,
                                  int first_key, Fp8* landing) {
    const int page = problem.page_tables[queries.chunk.first_table_entry + first_key / kPageSize];
    const Fp8* keys = PageTile<kDim, Fp8>(problem, page, queries.kv_head, KvPart::kKeys) +
                      first_key % kPageSize * kDim;
    ForMyFp8Pieces([&](unsigned piece) {
      const int to_values = piece * 16 < kKeys * kDim ? 0 : (kPageSize - kKeys) * kDim;
      CopyAsync(SharedAddress(landing) + piece * 16, keys + to_values + piece * 16);
    });
    CommitCopies();
  }

  // Keys and values together are laid out like one tile of twice the tokens.
  template <typename T>
  __device__ static void Expand(uint32_t stage, const Fp8* landing) {
    auto* tiles = static_cast<uint16_t*>(__cvta_shared_to_generic(stage));
    ForMyFp8Pieces([&](unsigned piece) { ExpandPiece<T, kDim>(tiles, landing, piece); });
  }

  template <typename Visit>
  __device__ static void ForMyFp8Pieces(Visit visit) {
#pragma unroll 1
    for (unsigned piece = threadIdx.x; piece < kFp8Bytes / 16; piece += kPrefillThreads) {
      visit(piece);
    }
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

template <typename T, int kDim, typename Kv>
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
  Fp8* landing = prefill_stages + 2 * Stage::kBytes;
  const auto fetch = [&](int first_key, uint32_t to) {
    if (kIsFp8<Kv>) return Stage::FetchFp8(problem, queries, first_key, landing);
    Stage::Fill(problem, queries, first_key, to);
  };
  fetch(key, stage);
  attention.LoadQueries(attention.FindQueries(problem, queries));
  for (; key < keys.end; key += Stage::kKeys) {
    AwaitCopies<0>();
    if (kIsFp8<Kv>) Stage::template Expand<T>(stage, landing);
    __syncthreads();
    const int next_key = key + Stage::kKeys;
    if (next_key < keys.end) fetch(next_key, next_stage);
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
    using Stage = PrefillStage<kDim>;
    const Grid grid = {dim3(num_tiles * params.shape.num_kv_heads), kPrefillThreads,
                       2 * Stage::kBytes + (params.fp8_cache ? Stage::kFp8Bytes : 0)};
    using T = decltype(type);
    const auto kernel =
        params.fp8_cache ? PrefillKernel<T, kDim, Fp8> : PrefillKernel<T, kDim, uint16_t>;
    Launch(queue, kernel, grid, problem, tiles);
  });
}

}  // namespace nibble::cuda
