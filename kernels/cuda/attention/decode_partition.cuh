// How decode attention divides its work. Every warp works this out for itself from the chunks, so
// the grid need not know their lengths.
//
// A "strip" is up to 16 queries of one chunk and KV head, against all the pages that the chunk
// sees. The strips' pages are laid along one line of slots, and block b takes the b-th equal run:
//
//   strips  .[------- 0 -------].[- 1 -].[- 2 -].[---------- 3 ----------]
//   blocks  |----- 0 -----|------ 1 ------|------ 2 ------|----- 3 -----|
//
// The empty slot before each strip stands for the cost of starting and finishing it. Where a
// slightly longer run allows it, as in small batches, every strip starts on a block's boundary
// instead, so that no block pays that cost twice.
//
// With an fp8 cache, a "page" of decode is two of the cache's, which makes it as many bytes.
#pragma once

#include "kernels/cuda/attention/common.cuh"

namespace nibble::cuda {

constexpr int kDecodeWarps = 4;  // Each takes a quarter of every page.
template <typename Kv>
constexpr int kPageKeys = kIsFp8<Kv> ? 2 * kPageSize : kPageSize;
template <typename Kv>
constexpr int kWarpKeys = kPageKeys<Kv> / kDecodeWarps;
constexpr int kSlotsBetweenStrips = 1;

struct Strip {
  Queries queries;
  int begin;  // The slots of its pages.
  int end;
};

// The blocks that share a strip.
struct Sharers {
  int first;
  int count;
};

template <typename Kv>
__device__ inline unsigned PagesOfStrip(const AttentionProblem& problem,
                                        const AttentionChunk& chunk) {
  const KeyRange keys = KeysSeen(problem.shape, chunk);
  return unsigned(keys.end + kPageKeys<Kv> - 1) / kPageKeys<Kv> -
         unsigned(keys.begin) / kPageKeys<Kv>;
}

__device__ inline unsigned StripsOfHead(const AttentionProblem& problem,
                                        const AttentionChunk& chunk) {
  return unsigned(chunk.num_rows * problem.group + kQueriesPerWarp - 1) / kQueriesPerWarp;
}

// A warp's place on the line of slots.
template <typename Kv>
struct Cursor {
  const AttentionChunk* chunk;
  Strip strip;
  KeyRange keys;  // That the chunk sees.
  int slot;
  int key;  // The first of the warp's quarter of the page.

  __device__ bool HasKeyFrom(int from) const {
    return key < keys.end && key + kWarpKeys<Kv> > from;
  }
  __device__ bool HasKeySeen() const { return HasKeyFrom(keys.begin); }
  __device__ int NextStripBegin() const { return strip.end + kSlotsBetweenStrips; }

  // Moves to the first page of the strip of `strip.queries`, which lies at slot `begin`.
  __device__ void Enter(const AttentionProblem& problem, int begin) {
    strip.begin = slot = begin;
    strip.end = begin + PagesOfStrip<Kv>(problem, strip.queries.chunk);
    keys = KeysSeen(problem.shape, strip.queries.chunk);
    key = (keys.begin & -kPageKeys<Kv>)+Warp() * kWarpKeys<Kv>;
  }

  __device__ void Skip(int pages) {
    slot += pages;
    key += pages * kPageKeys<Kv>;
  }

  // There must be a next strip.
  __device__ void NextStrip(const AttentionProblem& problem) {
    Queries& queries = strip.queries;
    queries.first += kQueriesPerWarp;
    if (queries.Count(problem) <= 0) {
      queries.first = 0;
      ++queries.kv_head;
    }
    if (queries.kv_head == problem.shape.num_kv_heads) {
      do {
        queries = {*++chunk, 0, 0};
      } while (queries.chunk.num_rows == 0);
    }
    Enter(problem, NextStripBegin());
  }
};

// One block's run of slots. The whole warp makes every call.
template <typename Kv>
class Partition {
 public:
  __device__ Partition(const AttentionProblem& problem, const AttentionChunk* chunks,
                       int num_chunks)
      : problem_(problem), chunks_(chunks), num_chunks_(num_chunks) {
    if (num_chunks * problem.shape.num_kv_heads <= gridDim.x) TryToAlign();
    if (!aligned_) {
      num_slots_ = SumOverStrips([](unsigned pages) { return pages + kSlotsBetweenStrips; });
      run_ = EvenRun(num_slots_);
    }
  }

  __device__ int Begin() const { return blockIdx.x * run_; }
  __device__ bool IsIdle() const { return Begin() >= num_slots_; }

  // The block's first page, which may lie at or past End.
  __device__ Cursor<Kv> First() const {
    int slot = 0;
    const AttentionChunk* chunk = FindChunk(slot);
    const unsigned strip_slots = SlotsOfStrip(*chunk);
    const unsigned strips_of_head = StripsOfHead(problem_, *chunk);
    const int strip = (Begin() - slot) / strip_slots;
    const int kv_head = strip / strips_of_head;
    const int first_query = (strip - kv_head * strips_of_head) * kQueriesPerWarp;
    Cursor<Kv> cursor = {chunk, {{*chunk, kv_head, first_query}}};
    cursor.Enter(problem_, slot + strip * strip_slots + (aligned_ ? 0 : kSlotsBetweenStrips));
    cursor.Skip(max(Begin() - cursor.slot, 0));
    return cursor;
  }

  __device__ int End(const Cursor<Kv>& first) const {
    return min(Begin() + int(run_), aligned_ ? first.strip.end : num_slots_);
  }

  __device__ Sharers SharersOf(const Strip& strip) const {
    const int first = strip.begin / run_;
    return {first, int((strip.end - 1) / run_) - first + 1};
  }

 private:
  // A second strip delays a block about as much as this many more pages do.
  static constexpr int kMaxExtraPages = 3;

  __device__ static unsigned EvenRun(unsigned slots) {
    return max((slots + gridDim.x - 1) / gridDim.x, 1U);
  }

  __device__ int NumStrips(const AttentionChunk& chunk) const {
    return problem_.shape.num_kv_heads * StripsOfHead(problem_, chunk);
  }

  __device__ unsigned SlotsOfStrip(const AttentionChunk& chunk) const {
    const unsigned pages = PagesOfStrip<Kv>(problem_, chunk);
    return aligned_ ? (pages + run_ - 1) / run_ * run_ : pages + kSlotsBetweenStrips;
  }

  template <typename OfPages>
  __device__ unsigned SumOverStrips(OfPages of_pages) const {
    unsigned sum = 0;
#pragma unroll 1
    for (int i = Lane(); i < num_chunks_; i += kWarpSize) {
      sum += NumStrips(chunks_[i]) * of_pages(PagesOfStrip<Kv>(problem_, chunks_[i]));
    }
    return __reduce_add_sync(kAllLanes, sum);
  }

  __device__ void TryToAlign() {
    const unsigned shortest = EvenRun(SumOverStrips([](unsigned pages) { return pages; }));
#pragma unroll 1
    for (run_ = shortest; run_ <= shortest + kMaxExtraPages; ++run_) {
      const unsigned blocks =
          SumOverStrips([&](unsigned pages) { return (pages + run_ - 1) / run_; });
      num_slots_ = blocks * run_;
      aligned_ = blocks <= gridDim.x;
      if (aligned_) return;
    }
  }

  // The chunk that has the block's first slot. Adds the slots before that chunk to `slot`.
  __device__ const AttentionChunk* FindChunk(int& slot) const {
    int index = 0;
    int slots = 0;  // Of this lane's chunk.
    for (;; index += kWarpSize) {
      const int mine = index + Lane();
      slots = mine < num_chunks_ ? NumStrips(chunks_[mine]) * SlotsOfStrip(chunks_[mine]) : 0;
      const int of_warp = __reduce_add_sync(kAllLanes, slots);
      if (Begin() < slot + of_warp) break;
      slot += of_warp;
    }
    int running = slots;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, running, step);
      if (Lane() >= step) running += earlier;
    }
    const bool passed = slot + running <= Begin();
    slot += __reduce_add_sync(kAllLanes, passed ? slots : 0);
    return chunks_ + index + __popc(__ballot_sync(kAllLanes, passed));
  }

  const AttentionProblem& problem_;
  const AttentionChunk* chunks_;
  int num_chunks_;
  bool aligned_ = false;
  unsigned run_ = 0;
  int num_slots_ = 0;
};

}  // namespace nibble::cuda
