// Flash attention over pages with wgmma. A block stays on its SM and takes tile after tile.
//
// One warp feeds a ring of keys and a ring of values by bulk copies. Two warpgroups of 64 queries
// read both. In each, the softmax of one tile runs under the product of the previous tile's weights
// with its values. Making the two take turns at the tensor cores measured slower.
// From an fp8 cache, four warps feed the rings and expand the elements on the way.
#include <algorithm>
#include <cstddef>

#include "kernels/cuda/attention/common.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace nibble::cuda {
namespace {

constexpr int kTileKeys = 2 * kPageSize;
constexpr int kMathWarps = PrefillTile::kQueries / kQueriesPerWarp;
constexpr int kFeedWarps = 4;
constexpr int kFlashThreads = (kMathWarps + kFeedWarps) * kWarpSize;

template <int kDim>
struct FlashShared {
  static constexpr int kStages = kDim == 64 ? 4 : 2;

  uint16_t tiles[2][kStages][kTileKeys * kDim];  // By KvPart.
  // Each warp's next queries and last outputs, which pass through here to move 16 bytes a thread.
  // They are laid out like keys.
  uint16_t queries[kMathWarps][kQueriesPerWarp * kDim];
  uint16_t outputs[kMathWarps][kQueriesPerWarp * kDim];
  uint64_t filled[2][kStages];
  uint64_t drained[2][kStages];
  alignas(128) Fp8 landings[kFeedWarps][kPageSize * kDim];  // Absent with a 16-bit cache.
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// One side's view of the ring of keys or of values. Tiles are counted from the block's first.
template <int kDim>
struct Ring {
  static constexpr int kStages = FlashShared<kDim>::kStages;

  FlashShared<kDim>& shared;
  const KvPart part;
  unsigned count = 0;

  __device__ int Index() const { return static_cast<int>(part); }
  __device__ uint16_t* Elements() const { return shared.tiles[Index()][count % kStages]; }
  __device__ uint32_t Tile() const { return SharedAddress(Elements()); }
  __device__ uint32_t Filled() const {
    return SharedAddress(&shared.filled[Index()][count % kStages]);
  }
  __device__ uint32_t Drained() const {
    return SharedAddress(&shared.drained[Index()][count % kStages]);
  }
  __device__ void AwaitFilled() const { AwaitPhase(Filled(), count / kStages % 2); }
  __device__ void AwaitDrained() const { AwaitPhase(Drained(), (count / kStages + 1) % 2); }

  __device__ void Release() {
    if (Lane() == 0) Arrive(Drained());
    ++count;
  }
};

// Tiles come costliest first. Blocks draw them to and fro, which evens out their loads.
struct Jobs {
  const PrefillTile* tiles;
  int count;  // Tiles times KV heads.

  __device__ int Index(int round) const {
    return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
  __device__ bool Has(int round) const { return Index(round) < count; }

  __device__ Queries At(const AttentionProblem& problem, int round) const {
    const unsigned index = Index(round);
    const PrefillTile tile = tiles[index / problem.shape.num_kv_heads];
    return {tile.chunk, static_cast<int>(index % problem.shape.num_kv_heads), tile.first_query};
  }
};

__device__ KeyRange KeysToVisit(const AttentionProblem& problem, const Queries& queries) {
  const KeyRange keys = queries.KeysSeenByAny(problem, PrefillTile::kQueries);
  return {keys.begin / kPageSize * kPageSize, keys.end};
}

// ---- The warp that copies. ----

template <int kDim>
__device__ void FillTile(const AttentionProblem& problem, const Queries& queries, int first_key,
                         Ring<kDim>& ring) {
  constexpr int kPageBytes = kPageSize * kDim * 2;
  const KeyRange wanted = KeysSeen(problem.shape, queries.chunk);
  const uint16_t* pages[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int entry = min(first_key + i * kPageSize, wanted.end - 1) / kPageSize;
    const int page = problem.page_tables[queries.chunk.first_table_entry + entry];
    pages[i] = PageTile<kDim>(problem, page, queries.kv_head, ring.part);
  }
  ring.AwaitDrained();
  // Stale keys do no harm, since their scores are replaced.
  if (ring.part == KvPart::kKeys ||
      (first_key >= wanted.begin && first_key + kTileKeys <= wanted.end)) {
    if (Lane() == 0) {
      ArriveExpecting(ring.Filled(), 2 * kPageBytes);
      BulkCopy(ring.Tile(), pages[0], kPageBytes, ring.Filled());
      BulkCopy(ring.Tile() + kPageBytes, pages[1], kPageBytes, ring.Filled());
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      CopyTile<kDim, kPageSize, kWarpSize, 4>(ring.Tile() + i * kPageBytes, pages[i], Lane(),
                                              first_key + i * kPageSize, wanted);
    }
    CommitCopies();
    AwaitCopies<0>();
    FenceAsyncProxy();
    __syncwarp();
    if (Lane() == 0) Arrive(ring.Filled());
  }
  __syncwarp();
  ++ring.count;
}

template <int kDim>
__device__ void Feed(const AttentionProblem& problem, const Jobs& jobs, FlashShared<kDim>& shared) {
  Ring<kDim> key_ring = {shared, KvPart::kKeys};
  Ring<kDim> value_ring = {shared, KvPart::kValues};
  for (int round = 0; jobs.Has(round); ++round) {
    const Queries queries = jobs.At(problem, round);
    const KeyRange keys = KeysToVisit(problem, queries);
    if (round == 0) AwaitPredecessor();
    // In the order of use: keys run one tile ahead of values.
    for (int key = keys.begin; key < keys.end + kTileKeys; key += kTileKeys) {
      if (key < keys.end) FillTile(problem, queries, key, key_ring);
      if (key > keys.begin) FillTile(problem, queries, key - kTileKeys, value_ring);
    }
  }
}

// ---- The warps that expand. ----

// One warp feeds page `half` of every tile of one ring. Each lane expands the pieces that it
// copied, a part of the page at a time, and starts to copy the same part of the next page in their
// place.
template <typename T, int kDim>
class Expander {
 public:
  __device__ Expander(FlashShared<kDim>& shared, int warp)
      : ring_{shared, KvPart{warp / 2}}, half_(warp % 2), landing_(shared.landings[warp]) {}

  __device__ void Run(const AttentionProblem& problem, const Jobs& jobs) {
    AwaitPredecessor();
    for (int round = 0; jobs.Has(round); ++round) {
      const Queries queries = jobs.At(problem, round);
      const KeyRange keys = KeysToVisit(problem, queries);
      const auto find = [&](int first_key) {
        const int entry = min(first_key + half_ * kPageSize, keys.end - 1) / kPageSize;
        const int page = problem.page_tables[queries.chunk.first_table_entry + entry];
        return PageTile<kDim, Fp8>(problem, page, queries.kv_head, ring_.part);
      };
      const Fp8* first = find(keys.begin);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) Fetch(first, step);
      for (int next = keys.begin + kTileKeys; next < keys.end + kTileKeys; next += kTileKeys) {
        FillPage(next < keys.end ? find(next) : nullptr);
      }
    }
  }

 private:
  static constexpr int kSteps = 4;
  static constexpr int kStepTokens = kPageSize / kSteps;
  static constexpr int kStepPieces = kStepTokens * kDim / 16;

  __device__ void Fetch(const Fp8* page, int step) const {
    if (page != nullptr) {
      const int start = step * kStepTokens * kDim + Lane() * 16;
#pragma unroll
      for (int piece = 0; piece < kStepPieces; piece += kWarpSize) {
        CopyAsync(SharedAddress(landing_) + start + piece * 16, page + start + piece * 16);
      }
    }
    CommitCopies();
  }

  __device__ void FillPage(const Fp8* next_page) {
    uint16_t* page = ring_.Elements() + half_ * kPageSize * kDim;
    ring_.AwaitDrained();
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      AwaitCopies<kSteps - 1>();
      const int start = step * kStepTokens * kDim;
#pragma unroll
      for (int piece = 0; piece < kStepPieces; piece += kWarpSize) {
        ExpandPiece<T, kDim>(page + start, landing_ + start, piece + Lane());
      }
      Fetch(next_page, step);
    }
    FenceAsyncProxy();
    __syncwarp();
    if (Lane() == 0) Arrive(ring_.Filled());
    ++ring_.count;
  }

  Ring<kDim> ring_;
  const int half_;
  Fp8* const landing_;
};

// ---- The warps that compute. ----

template <int kRows>
__device__ void PinFragments(uint32_t (&fragments)[kRows][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kRows; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// Calls visit(index, dim) for this lane's 16-byte pieces of a warp's 16 queries. Eight lanes cover
// a line of 128 bytes.
template <int kDim, typename Visit>
__device__ void ForEachPiece(Visit visit) {
#pragma unroll
  for (int index = 0; index < kQueriesPerWarp; index += 4) {
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 64) visit(index + Lane() / 8, dim + Lane() % 8 * 8);
  }
}

template <typename T, int kDim>
class MathWarp {
 public:
  __device__ MathWarp(const AttentionProblem& problem, FlashShared<kDim>& shared, int warp)
      : problem_(problem),
        shared_(shared),
        warp_(warp),
        key_ring_{shared, KvPart::kKeys},
        value_ring_{shared, KvPart::kValues} {}

  __device__ void Run(const Jobs& jobs) {
    for (int round = 0; jobs.Has(round); ++round) {
      const Queries tile = jobs.At(problem_, round);
      if (round == 0) {
        AwaitPredecessor();
        AdmitSuccessor();
        FetchQueries(Mine(tile));
      }
      TakeQueries();
      if (jobs.Has(round + 1)) FetchQueries(Mine(jobs.At(problem_, round + 1)));
      Attend(Mine(tile), KeysToVisit(problem_, tile));
      Store(Mine(tile));
    }
  }

 private:
  // Bytes from one group of 8 tokens to the next, and from one panel of 64 dims to the next.
  static constexpr int kGroupBytes = 2 * KvTileIndex(kDim, 8, 0);
  static constexpr int kPanelBytes = 1024;

  __device__ Queries Mine(Queries tile) const {
    tile.first += warp_ * kQueriesPerWarp;
    return tile;
  }

  __device__ void FetchQueries(const Queries& queries) const {
    ForEachPiece<kDim>([&](int index, int dim) {
      CopyAsync(SharedAddress(&shared_.queries[warp_][KvTileIndex(kDim, index, dim)]),
                queries.Input<kDim>(problem_, queries.At(problem_, index)) + dim);
    });
    CommitCopies();
  }

  __device__ void TakeQueries() {
    AwaitCopies<0>();
    __syncwarp();
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      const int at = KvTileIndex(kDim, Lane() % 16, dim + Lane() / 16 * 8);
      LoadMatrices(query_[dim / 16], SharedAddress(&shared_.queries[warp_][at]));
    }
    __syncwarp();
  }

  __device__ void StartScores() {
    const uint64_t keys = SwizzledOperand(key_ring_.Tile(), 16, kGroupBytes);
    PinFragments(query_);
    WgmmaFence();
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      Wgmma<T>(scores_, query_[dim / 16], keys + KvTileIndex(kDim, 0, dim) / 8, dim > 0);
    }
    WgmmaCommit();
  }

  __device__ void StartSums() {
    value_ring_.AwaitFilled();
    const uint64_t values = SwizzledOperand(value_ring_.Tile(), kPanelBytes, kGroupBytes);
    WgmmaFence();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      Wgmma<T, true>(sums_, weights_[key / 16], values + KvTileIndex(kDim, key, 0) / 8);
    }
    WgmmaCommit();
  }

  template <int kPending>
  __device__ void FinishScores(int first_key, KeyRange unmasked) {
    WgmmaWait<kPending>();
    PinRegisters(scores_);
    key_ring_.Release();
    if (problem_.alibi_slopes) softmax_.AddAlibi(scores_, first_key);
    if (first_key < unmasked.begin || first_key + kTileKeys > unmasked.end) {
      softmax_.HideUnseen(scores_, first_key);
    }
    softmax_.Weigh(scores_, problem_.log2_scale);
    PinRegisters(scores_);
  }

  __device__ void FinishSums() {
    WgmmaWait<0>();
    PinRegisters(sums_);
    value_ring_.Release();
  }

  __device__ void PrepareSums() {
    PinRegisters(scores_);
    PackWeights<T>(scores_, weights_);
    PinFragments(weights_);
    PinRegisters(sums_);
  }

  __device__ void Attend(const Queries& queries, KeyRange keys) {
    key_ring_.AwaitFilled();
    StartScores();
    const KeyRange unmasked = queries.KeysSeenByAll(problem_, kQueriesPerWarp);
    softmax_.Start(problem_, queries);
    FinishScores<0>(keys.begin, unmasked);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i] = 0;
    PrepareSums();
    if (keys.begin + kTileKeys < keys.end) key_ring_.AwaitFilled();
#pragma unroll 1
    for (int key = keys.begin + kTileKeys; key < keys.end; key += kTileKeys) {
      StartScores();
      StartSums();
      FinishScores<1>(key, unmasked);
      // Besides, this branch keeps the compiler from moving the next wait above the softmax.
      if (key + kTileKeys < keys.end) key_ring_.AwaitFilled();
      FinishSums();
      softmax_.Rescale(sums_);
      PrepareSums();
    }
    StartSums();
    FinishSums();
  }

  __device__ void Store(const Queries& queries) const {
    uint16_t* staged = shared_.outputs[warp_];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = __fdividef(1, softmax_.Total(half));
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 8) {
        const float* pair = sums_ + dim / 2 + 2 * half;
        uint16_t* piece = staged + KvTileIndex(kDim, Lane() / 4 + 8 * half, dim);
        reinterpret_cast<uint32_t*>(piece)[Lane() % 4] =
            PackPair<T>(pair[0] * scale, pair[1] * scale);
      }
    }
    __syncwarp();
    ForEachPiece<kDim>([&](int index, int dim) {
      const uint4 piece = *reinterpret_cast<const uint4*>(staged + KvTileIndex(kDim, index, dim));
      void* out = queries.Output<kDim>(problem_, queries.At(problem_, index), dim);
      if (index < queries.Count(problem_)) *static_cast<uint4*>(out) = piece;
    });
  }

  const AttentionProblem& problem_;
  FlashShared<kDim>& shared_;
  const int warp_;
  Ring<kDim> key_ring_;
  Ring<kDim> value_ring_;
  OnlineSoftmax softmax_;
  uint32_t query_[kDim / 16][4];
  float scores_[kTileKeys / 2];
  uint32_t weights_[kTileKeys / 16][4];
  float sums_[kDim / 2];
};

#endif

template <typename T, int kDim>
__global__ void __launch_bounds__(kFlashThreads, 1)
    FlashKernel(const __grid_constant__ AttentionProblem problem, const PrefillTile* tiles,
                int num_jobs) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ __align__(1024) uint8_t flash_shared[];
  auto& shared = *reinterpret_cast<FlashShared<kDim>*>(flash_shared);
  if (threadIdx.x < 2 * FlashShared<kDim>::kStages) {
    InitBarrier(SharedAddress(&shared.filled[threadIdx.x % 2][threadIdx.x / 2]),
                problem.fp8_cache ? kFeedWarps / 2 : 1);
    InitBarrier(SharedAddress(&shared.drained[threadIdx.x % 2][threadIdx.x / 2]), kMathWarps);
    FenceAsyncProxy();
  }
  __syncthreads();

  // The three warpgroups share 3 x 168 registers a thread.
  const Jobs jobs = {tiles, num_jobs};
  const int warp = Warp();
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (problem.fp8_cache) {
      Expander<T, kDim>(shared, warp - kMathWarps).Run(problem, jobs);
    } else if (warp == kMathWarps) {
      Feed(problem, jobs, shared);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    MathWarp<T, kDim>(problem, shared, warp).Run(jobs);
  }
#endif
}

template <typename T, int kDim>
void LaunchFlash(const Queue& queue, const AttentionProblem& problem, const PrefillTile* tiles,
                 int num_jobs) {
  using Shared = FlashShared<kDim>;
  const int bytes = problem.fp8_cache ? sizeof(Shared) : offsetof(Shared, landings);
  const Grid grid = {dim3(std::min(num_jobs, queue.num_sms)), kFlashThreads, bytes};
  Launch(queue, FlashKernel<T, kDim>, grid, problem, tiles, num_jobs);
}

}  // namespace

void PrefillWithWgmma(const Queue& queue, const AttentionProblem& problem, const PrefillTile* tiles,
                      int num_tiles) {
  WithType(problem.dtype, [&](auto type) {
    using T = decltype(type);
    const auto launch = problem.shape.head_dim == 64 ? LaunchFlash<T, 64> : LaunchFlash<T, 128>;
    launch(queue, problem, tiles, num_tiles * problem.shape.num_kv_heads);
  });
}

}  // namespace nibble::cuda
