// Decode attention: every SM streams an equal share of the cache, whatever the lengths.
//
// A "strip" is up to 16 queries of one chunk and KV head, against all the pages that the chunk
// sees. The strips' pages are numbered end to end, and block b takes the b-th equal run of them:
//
//   strips  |-------- 0 --------|- 1 -|- 2 -|------------- 3 -------------|
//   blocks  |----- 0 -----|------- 1 -------|------ 2 ------|----- 3 -----|
//
// Each warp takes a quarter of every page through its own ring of buffers, so warps meet only at
// the end of a strip. Blocks that share a strip exchange partial results through the workspace, and
// each merges some of the outputs, in a fixed order. They wait for each other, which is safe
// because the grid is small enough to be resident all at once.
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kWarpKeys = 16;
constexpr int kDecodeWarps = kPageSize / kWarpKeys;
constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;

// ---- Partial results. ----

// Two neighbouring dims of one query, over some of its keys.
struct alignas(16) Partial {
  float largest = kNoScore;  // In powers of two; the weights are relative to it.
  float total = 0;
  float2 sums = {0, 0};
};

template <int kCount>
__device__ Partial Merge(const Partial (&parts)[kCount]) {
  Partial merged;
#pragma unroll
  for (const Partial& part : parts) merged.largest = fmaxf(merged.largest, part.largest);
#pragma unroll
  for (const Partial& part : parts) {
    const float shrink = Exp2(part.largest - merged.largest);
    merged.total += part.total * shrink;
    merged.sums.x += part.sums.x * shrink;
    merged.sums.y += part.sums.y * shrink;
  }
  return merged;
}

__device__ Partial FromOtherLane(const Partial& mine, int lane_mask) {
  const auto swap = [&](float value) { return __shfl_xor_sync(kAllLanes, value, lane_mask); };
  return {swap(mine.largest), swap(mine.total), {swap(mine.sums.x), swap(mine.sums.y)}};
}

// A place for one Partial in the workspace: zero when empty, and marked full by the sign bit of
// `total`. The 16 bytes move atomically, so a hand-over costs one trip to L2 and needs no fence.
class Mailbox {
 public:
  __device__ void Post(const Partial& part) {
    Store(Join(part.largest, __uint_as_float(__float_as_uint(part.total) | kFull)),
          Join(part.sums.x, part.sums.y));
  }

  __device__ void Clear() { Store(0, 0); }

  // Returns whether it was full.
  __device__ bool Peek(Partial& part) const {
    asm volatile(
        "{ .reg .b128 all; .reg .b64 low, high; ld.relaxed.gpu.global.b128 all, [%4];\n"
        "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
        : "=f"(part.largest), "=f"(part.total), "=f"(part.sums.x), "=f"(part.sums.y)
        : "l"(&bits_)
        : "memory");
    const bool full = __float_as_uint(part.total) & kFull;
    part.total = fabsf(part.total);
    return full;
  }

 private:
  static constexpr uint32_t kFull = 0x80000000;

  __device__ static uint64_t Join(float low, float high) {
    return uint64_t{__float_as_uint(high)} << 32 | __float_as_uint(low);
  }

  __device__ void Store(uint64_t low, uint64_t high) {
    asm volatile(
        "{ .reg .b128 all; mov.b128 all, {%1, %2}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(
            &bits_),
        "l"(low), "l"(high)
        : "memory");
  }

  uint4 bits_;
};

// A block shares at most two strips: one that began in an earlier block, and one that it begins.
struct BlockMail {
  static constexpr int kMaxPairs = kQueriesPerWarp * 256 / 2;

  Mailbox continued[kMaxPairs];
  Mailbox begun[kMaxPairs];
};

// ---- The division of work. ----

struct Strip {
  Queries queries;
  int begin;  // Its pages, in the numbering of all strips' pages.
  int end;

  // It has one Partial for each pair of dims of each query.
  __device__ int NumPairs(const AttentionProblem& problem, int dim) const {
    return min(queries.Count(problem), kQueriesPerWarp) * (dim / 2);
  }
};

// Starting and finishing a strip takes about as long as a page does, so each is counted with an
// empty page at its front.
constexpr int kEmptyPages = 1;

__device__ int PagesOfStrip(const AttentionProblem& problem, const AttentionChunk& chunk) {
  const KeyRange keys = KeysSeen(problem.shape, chunk);
  return unsigned(keys.end + kPageSize - 1) / kPageSize - unsigned(keys.begin) / kPageSize +
         kEmptyPages;
}

__device__ int StripsOfHead(const AttentionProblem& problem, const AttentionChunk& chunk) {
  return unsigned(chunk.num_rows * problem.group + kQueriesPerWarp - 1) / kQueriesPerWarp;
}

__device__ int PagesOfAllStrips(const AttentionProblem& problem, const AttentionChunk& chunk) {
  return problem.shape.num_kv_heads * StripsOfHead(problem, chunk) * PagesOfStrip(problem, chunk);
}

// A warp's position in the numbering of all strips' pages.
struct Cursor {
  const AttentionChunk* chunk;
  Strip strip;
  KeyRange keys;  // That the chunk sees.
  int page;
  int key;  // The first of the warp's quarter of the page.

  __device__ bool HasAnyKey(int from) const { return key < keys.end && key + kWarpKeys > from; }

  // To the first page of the strip of `strip.queries`, which is page `begin`.
  __device__ void Enter(const AttentionProblem& problem, int begin) {
    strip.begin = page = begin;
    strip.end = begin + PagesOfStrip(problem, strip.queries.chunk);
    keys = KeysSeen(problem.shape, strip.queries.chunk);
    key = (keys.begin & -kPageSize) - kEmptyPages * kPageSize + Warp() * kWarpKeys;
  }

  __device__ void Skip(int pages) {
    page += pages;
    key += pages * kPageSize;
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
    Enter(problem, strip.end);
  }
};

__device__ int CountPages(const AttentionProblem& problem, const AttentionChunk* chunks,
                          int num_chunks) {
  int pages = 0;
#pragma unroll 4
  for (int i = Lane(); i < num_chunks; i += kWarpSize)
    pages += PagesOfAllStrips(problem, chunks[i]);
  return __reduce_add_sync(kAllLanes, pages);
}

// `page` is below CountPages.
__device__ Cursor Seek(const AttentionProblem& problem, const AttentionChunk* chunks,
                       int num_chunks, int page) {
  int index = 0;
  int chunk_begin = 0;
  int pages = 0;
  for (;; index += kWarpSize) {
    pages = index + Lane() < num_chunks ? PagesOfAllStrips(problem, chunks[index + Lane()]) : 0;
    const int batch = __reduce_add_sync(kAllLanes, pages);
    if (page < chunk_begin + batch) break;
    chunk_begin += batch;
  }
  int running = pages;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, running, step);
    if (Lane() >= step) running += earlier;
  }
  const bool passed = chunk_begin + running <= page;
  index += __popc(__ballot_sync(kAllLanes, passed));
  chunk_begin += __reduce_add_sync(kAllLanes, passed ? pages : 0);

  const AttentionChunk chunk = chunks[index];
  const unsigned strip_pages = PagesOfStrip(problem, chunk);
  const unsigned strips_of_head = StripsOfHead(problem, chunk);
  const int strip = (page - chunk_begin) / strip_pages;
  const int kv_head = strip / strips_of_head;
  const int first_query = (strip - kv_head * strips_of_head) * kQueriesPerWarp;
  Cursor cursor = {chunks + index, {{chunk, kv_head, first_query}}};
  cursor.Enter(problem, chunk_begin + strip * strip_pages);
  cursor.Skip(page - cursor.page);
  return cursor;
}

// ---- Streaming the cache. ----

template <int kDim>
struct DecodeShared {
  // A warp's keys and values of one page. Once they are used, its sums fit there exactly.
  union Buffer {
    uint16_t tiles[2][kWarpKeys * kDim];
    float sums[kQueriesPerWarp][kDim];
  };
  static constexpr int kStages = 96 * 1024 / (kDecodeWarps * sizeof(Buffer));

  Buffer buffers[kStages][kDecodeWarps];
  float2 largest_and_total[kDecodeWarps][kQueriesPerWarp];

  // Swizzled, so that the four queries that a half-warp writes fall in different banks.
  __device__ float2& Sums(int stage, int warp, int query, int dim) {
    return reinterpret_cast<float2&>(buffers[stage][warp].sums[query][dim ^ (query % 4 * 8)]);
  }
};

// Copies a warp's quarter of a page, given the address of its keys.
template <int kDim>
__device__ void CopyQuarter(uint32_t buffer, const uint16_t* keys) {
  constexpr int kElements = kWarpKeys * kDim;
  buffer += Lane() * 16;
  keys += Lane() * 8;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
#pragma unroll
    for (int i = 0; i < kElements; i += kWarpSize * 8) {
      CopyAsync(buffer + 2 * (part * kElements + i), keys + part * kPageSize * kDim + i);
    }
  }
}

// Finds a warp's quarter of successive pages, up to page `end`.
template <int kDim>
class PageFinder {
 public:
  __device__ PageFinder(const Cursor& cursor, int end) : cursor_(cursor), end_(end) {}

  // Whether the next quarter holds keys of this step's own rows.
  __device__ bool NextIsFresh() const {
    const AttentionChunk& chunk = cursor_.strip.queries.chunk;
    return cursor_.page < end_ && cursor_.HasAnyKey(chunk.num_keys - chunk.num_rows);
  }

  // The address of the next quarter's keys, or null if none of them is wanted.
  __device__ const uint16_t* Next(const AttentionProblem& problem) {
    if (cursor_.page >= end_) return nullptr;
    const uint16_t* keys = nullptr;
    if (cursor_.HasAnyKey(cursor_.keys.begin)) {
      const Queries& queries = cursor_.strip.queries;
      const unsigned key = cursor_.key;
      const int page = LookUp(problem, queries.chunk, key / kPageSize);
      keys = PageTile<kDim>(problem, page, queries.kv_head, KvPart::kKeys) + key % kPageSize * kDim;
    }
    cursor_.Skip(1);
    if (cursor_.page == cursor_.strip.end && cursor_.page < end_) cursor_.NextStrip(problem);
    return keys;
  }

 private:
  // The lanes hold 32 entries of the page table, so that few copies wait for a lookup.
  __device__ int LookUp(const AttentionProblem& problem, const AttentionChunk& chunk,
                        unsigned index) {
    const int first = index / kWarpSize * kWarpSize;
    if (held_chunk_ != cursor_.chunk || held_first_ != first) {
      held_chunk_ = cursor_.chunk;
      held_first_ = first;
      const int mine = min(first + Lane(), int(unsigned(chunk.num_keys - 1) / kPageSize));
      held_entry_ = problem.page_tables[chunk.first_table_entry + mine];
    }
    return __shfl_sync(kAllLanes, held_entry_, index % kWarpSize);
  }

  Cursor cursor_;
  int end_;
  const AttentionChunk* held_chunk_ = nullptr;
  int held_first_ = 0;
  int held_entry_ = 0;
};

// Stale values must become zeros, since a weight of zero would not cancel a NaN.
template <typename T, int kDim>
__device__ void AttendQuarter(const AttentionProblem& problem, const Cursor& cursor,
                              uint32_t buffer, WarpAttention<T, kDim>& attention) {
  const auto pair_mask = [&](int offset) {
    const unsigned at = cursor.key + Lane() % 4 * 2 + offset - cursor.keys.begin;
    const unsigned count = cursor.keys.end - cursor.keys.begin;
    return (at < count ? 0xFFFFU : 0) | (at + 1 < count ? 0xFFFF0000U : 0);
  };
  const uint32_t masks[] = {pair_mask(0), pair_mask(8)};
  attention.template Attend<kWarpKeys>(problem, buffer, buffer + kWarpKeys * kDim * 2, cursor.key,
                                       true, [&](uint32_t(&fragment)[4]) {
#pragma unroll
                                         for (int i = 0; i < 4; ++i) fragment[i] &= masks[i % 2];
                                       });
}

// ---- Finishing a strip. ----

template <int kDim>
__device__ void* OutputOf(const AttentionProblem& problem, const Queries& queries, unsigned pair) {
  return queries.Output<kDim>(problem, queries.At(problem, pair / (kDim / 2)),
                              pair % (kDim / 2) * 2);
}

template <typename T>
__device__ uint32_t Finish(const Partial& whole) {
  const float scale = __fdividef(1, whole.total);
  return PackPair<T>(whole.sums.x * scale, whole.sums.y * scale);
}

// Merges the block's warps through the buffers of `stage`. The result goes to `mail`, or, if that
// is null because the strip is the block's alone, to the output.
template <typename T, int kDim>
__device__ void MergeWarps(const AttentionProblem& problem, const Strip& strip,
                           const WarpAttention<T, kDim>& attention, DecodeShared<kDim>& shared,
                           int stage, int warp, Mailbox* mail) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= strip.queries.Count(problem)) break;
    const int query = Lane() / 4 + 8 * half;
    const float total = attention.softmax.Total(half);
    if (Lane() % 4 == 0) {
      shared.largest_and_total[warp][query] = {attention.softmax.Largest(half) * problem.log2_scale,
                                               total};
    }
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 8) {
      const float* pair = attention.sums + dim / 2 + 2 * half;
      shared.Sums(stage, warp, query, dim + Lane() % 4 * 2) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
  // Two neighbouring pairs a thread, which share their weights.
#pragma unroll 1
  for (unsigned pair = 2 * threadIdx.x; pair < strip.NumPairs(problem, kDim);
       pair += 2 * kDecodeThreads) {
    const int query = pair / (kDim / 2);
    Partial parts[2][kDecodeWarps];
#pragma unroll
    for (int from = 0; from < kDecodeWarps; ++from) {
      const float2 weights = shared.largest_and_total[from][query];
      const auto sums =
          reinterpret_cast<const float4&>(shared.Sums(stage, from, query, pair % (kDim / 2) * 2));
      parts[0][from] = {weights.x, weights.y, {sums.x, sums.y}};
      parts[1][from] = {weights.x, weights.y, {sums.z, sums.w}};
    }
    const Partial merged[] = {Merge(parts[0]), Merge(parts[1])};
    if (mail != nullptr) {
      mail[pair].Post(merged[0]);
      mail[pair + 1].Post(merged[1]);
    } else {
      *static_cast<uint2*>(OutputOf<kDim>(problem, strip.queries, pair)) = {Finish<T>(merged[0]),
                                                                            Finish<T>(merged[1])};
    }
  }
}

constexpr int kMailsInFlight = 4;

// Waits for, merges and clears the mail about `pair` from blocks `from`, `from + step` and so on,
// of the `num_blocks` that share a strip. `mail` is the first block's.
__device__ Partial Collect(BlockMail* mail, int num_blocks, int pair, int from, int step) {
  Partial parts[kMailsInFlight + 1];
  for (; from < num_blocks; from += kMailsInFlight * step) {
    Mailbox* boxes[kMailsInFlight];
#pragma unroll
    for (int i = 0; i < kMailsInFlight; ++i) {
      const int block = from + i * step;
      boxes[i] = (block == 0 ? mail->begun : mail[block].continued) + pair;
      parts[i + 1] = {};
    }
    for (bool complete = false; !complete;) {
      complete = true;
#pragma unroll
      for (int i = 0; i < kMailsInFlight; ++i) {
        if (from + i * step < num_blocks) complete &= boxes[i]->Peek(parts[i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kMailsInFlight; ++i) {
      if (from + i * step < num_blocks) boxes[i]->Clear();
    }
    parts[0] = Merge(parts);
  }
  return parts[0];
}

// The blocks that share a strip.
struct Sharers {
  int first;
  int count;
};

// Writes this block's part of a shared strip's output. Enough lanes work on each pair that its mail
// is all in flight at once.
template <typename T, int kDim>
__device__ void MergeBlocks(const AttentionProblem& problem, const Strip& strip, Sharers sharers,
                            BlockMail* mail) {
  const int log2_lanes = min(32 - __clz((sharers.count - 1) / kMailsInFlight), 5);
  const int lanes = 1 << log2_lanes;
  const int member = threadIdx.x & (lanes - 1);
  const int pairs_per_block = kDecodeThreads >> log2_lanes;
  // The number of pairs is a multiple of 16, so a warp can have idle lanes only if `lanes` is 1.
  for (int pair = (blockIdx.x - sharers.first) * pairs_per_block + (threadIdx.x >> log2_lanes);
       pair < strip.NumPairs(problem, kDim); pair += sharers.count * pairs_per_block) {
    auto* out = static_cast<uint32_t*>(OutputOf<kDim>(problem, strip.queries, pair));
    asm volatile("" : "+l"(out));  // Worked out before the wait rather than after it.
    Partial merged = Collect(mail + sharers.first, sharers.count, pair, member, lanes);
    for (int mask = 1; mask < lanes; mask *= 2) {
      merged = Merge<2>({merged, FromOtherLane(merged, mask)});
    }
    if (member == 0) *out = Finish<T>(merged);
  }
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kDecodeThreads)
    DecodeKernel(const __grid_constant__ AttentionProblem problem, const AttentionChunk* chunks,
                 int num_chunks, BlockMail* mail) {
  using Shared = DecodeShared<kDim>;
  extern __shared__ __align__(128) uint8_t decode_shared[];
  Shared& shared = *reinterpret_cast<Shared*>(decode_shared);
  const int warp = Warp();
  const auto buffer = [&](int stage) { return SharedAddress(&shared.buffers[stage][warp]); };

  const int num_pages = CountPages(problem, chunks, num_chunks);
  const int share = (num_pages + gridDim.x - 1) / gridDim.x;
  const int begin = blockIdx.x * share;
  const int end = min(begin + share, num_pages);
  if (begin >= end) return AwaitPredecessor();
  Cursor cursor = Seek(problem, chunks, num_chunks, begin);
  const auto sharers_of = [&](const Strip& strip) {
    const int first = unsigned(strip.begin) / share;
    return Sharers{first, int(unsigned(strip.end - 1) / share) - first + 1};
  };
  const Strip first_strip = cursor.strip;
  const Sharers first_sharers = sharers_of(first_strip);

  // The ring fills while the preceding kernel runs. Buffers that hold this step's own keys are
  // filled again when it has ended, and then from L2. Lane i remembers whence stage i came.
  PageFinder<kDim> finder(cursor, end);
  unsigned fresh_stages = 0;
  uint64_t source = 0;
#pragma unroll 1
  for (int stage = 0; stage < Shared::kStages; ++stage) {
    fresh_stages |= finder.NextIsFresh() << stage;
    const uint16_t* keys = finder.Next(problem);
    if (keys != nullptr) CopyQuarter<kDim>(buffer(stage), keys);
    CommitCopies();
    if (Lane() == stage) source = reinterpret_cast<uint64_t>(keys);
  }
  WarpAttention<T, kDim> attention;
  attention.Start(problem, cursor.strip.queries);
  const auto inputs = attention.FindQueries(problem, cursor.strip.queries);
  if (fresh_stages != 0) AwaitCopies<0>();

  AwaitPredecessor();
  AdmitSuccessor();
  attention.LoadQueries(inputs);
  for (unsigned left = fresh_stages; left != 0; left &= left - 1) {
    const int stage = __ffs(left) - 1;
    CopyQuarter<kDim>(buffer(stage),
                      reinterpret_cast<const uint16_t*>(__shfl_sync(kAllLanes, source, stage)));
    CommitCopies();
  }

  for (int stage = 0;; stage = stage + 1 == Shared::kStages ? 0 : stage + 1) {
    if (fresh_stages >> stage & 1) {
      AwaitCopies<0>();
      fresh_stages = 0;
    }
    AwaitCopies<Shared::kStages - 1>();
    __syncwarp();
    if (cursor.HasAnyKey(cursor.keys.begin))
      AttendQuarter(problem, cursor, buffer(stage), attention);
    __syncwarp();
    cursor.Skip(1);
    if (cursor.page == end || cursor.page == cursor.strip.end) {
      const Strip done = cursor.strip;
      const bool more = cursor.page < end;
      if (more) {
        cursor.NextStrip(problem);
        attention.LoadQueries(attention.FindQueries(problem, cursor.strip.queries));
      }
      Mailbox* box = done.end > end ? mail[blockIdx.x].begun : nullptr;
      if (done.begin < begin) box = mail[blockIdx.x].continued;
      MergeWarps(problem, done, attention, shared, stage, warp, box);
      if (!more) break;
      __syncthreads();
      attention.Start(problem, cursor.strip.queries);
    }
    if (const uint16_t* keys = finder.Next(problem)) CopyQuarter<kDim>(buffer(stage), keys);
    CommitCopies();
  }

  if (first_sharers.count > 1) MergeBlocks<T, kDim>(problem, first_strip, first_sharers, mail);
  if (cursor.strip.begin > begin && cursor.strip.end > end) {
    MergeBlocks<T, kDim>(problem, cursor.strip, sharers_of(cursor.strip), mail);
  }
}

}  // namespace

size_t DecodeWorkspaceBytes(const Queue& queue) { return queue.num_sms * sizeof(BlockMail); }

void DecodeAttention(const Queue& queue, const AttentionParams& params,
                     const AttentionChunk* chunks, int num_chunks, void* workspace) {
  if (num_chunks == 0) return;
  WithTypeAndHeadDim(params, [&](auto type, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    const Grid grid = {dim3(queue.num_sms), kDecodeThreads, sizeof(DecodeShared<kDim>)};
    Launch(queue, DecodeKernel<decltype(type), kDim>, grid, AttentionProblem(params), chunks,
           num_chunks, static_cast<BlockMail*>(workspace));
  });
}

}  // namespace nibble::cuda
