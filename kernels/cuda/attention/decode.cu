// Decode attention: every SM streams an equal share of the cache (see decode_partition.cuh).
//
// Each warp takes a quarter of every page through its own ring of buffers, so warps meet only at
// the end of a strip. Blocks that share a strip exchange partial results through the workspace, and
// each merges some of the outputs, in a fixed order. They wait for each other, which is safe
// because the grid is small enough to be resident all at once.
#include "kernels/cuda/attention/decode_partition.cuh"
#include "kernels/cuda/attention/partial.cuh"
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;

// The work on a page shrinks less than its bytes do, so the narrowest heads need twice the warps.
constexpr int BlocksPerSm(int head_dim) { return head_dim == 64 ? 2 : 1; }

// A block shares at most two strips: one that began in an earlier block, and one that it begins.
struct BlockMail {
  static constexpr int kMaxPairs = kQueriesPerWarp * 256 / 2;

  Mailbox continued[kMaxPairs];
  Mailbox begun[kMaxPairs];
};

template <int kDim>
struct DecodeShared {
  // A warp's keys and values of one page. Once they are used, its sums fit there exactly.
  union Buffer {
    uint16_t tiles[2][kWarpKeys<uint16_t> * kDim];
    float sums[kQueriesPerWarp][kDim];
  };
  // 64 KB an SM covers the latency of memory; a deeper ring measured no faster.
  static constexpr int kStages = 64 * 1024 / BlocksPerSm(kDim) / (kDecodeWarps * sizeof(Buffer));

  Buffer buffers[kStages][kDecodeWarps];
  uint64_t filled[kStages][kDecodeWarps];
  float2 largest_and_total[kDecodeWarps][kQueriesPerWarp];

  // Swizzled, so that the four queries that a half-warp writes fall in different banks.
  __device__ float2& Sums(int stage, int warp, int query, int dim) {
    return reinterpret_cast<float2&>(buffers[stage][warp].sums[query][dim ^ (query % 4 * 8)]);
  }
};

// ---- Streaming the cache. ----

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopies = true;
#else
[[maybe_unused]] constexpr bool kHasBulkCopies = false;
#endif

// A warp's buffers. Every stage is filled and awaited in turn; a null source leaves it as it is.
// Bulk copies are 2% faster, mostly because they can be told to spare L2.
template <int kDim, typename Kv>
class QuarterRing {
 public:
  static constexpr int kStages = DecodeShared<kDim>::kStages;
  static constexpr int kTileBytes = kWarpKeys<Kv> * kDim * sizeof(Kv);

  __device__ QuarterRing(DecodeShared<kDim>& shared, int warp, Arch arch)
      : shared_(shared), warp_(warp), bulk_(kHasBulkCopies && arch == Arch::kHopper) {
    if (bulk_ && Lane() < kStages) InitBarrier(Barrier(Lane()), 1);
    FenceWrites();
    __syncwarp();
  }

  __device__ uint32_t Buffer(int stage) const {
    return SharedAddress(&shared_.buffers[stage][warp_]);
  }

  // Orders this thread's writes to shared memory before later copies.
  __device__ void FenceWrites() const {
    if (bulk_) FenceAsyncProxy();
  }

  // `keys` is the address of the quarter's keys; its values lie a page's keys further on.
  __device__ void Fill(int stage, const Kv* keys) {
    if (keys != nullptr) {
      Copy(Buffer(stage), keys, stage);
      pending_ |= 1 << stage;
    }
    if (!bulk_) CommitCopies();
  }

  // By one lane.
  __device__ void Prefetch(const Kv* keys) const {
    if (!bulk_ || keys == nullptr) return;
    PrefetchToL2(keys, kTileBytes);
    PrefetchToL2(keys + kPageSize * kDim, kTileBytes);
  }

  __device__ void Await(int stage) {
    if (bulk_) {
      if (pending_ >> stage & 1) AwaitPhase(Barrier(stage), phases_ >> stage & 1);
      phases_ ^= pending_ & 1 << stage;
    } else if (out_of_turn_ >> stage & 1) {
      AwaitCopies<0>();
      out_of_turn_ = 0;
    } else {
      AwaitCopies<kStages - 1>();
    }
    pending_ &= ~(1 << stage);
    __syncwarp();
  }

  // After this, the stages in the mask may be filled a second time before their turn comes.
  __device__ void Reopen(unsigned stages) {
    out_of_turn_ = stages;
    for (unsigned left = stages; left != 0; left &= left - 1) Await(__ffs(left) - 1);
    out_of_turn_ = stages;
  }

 private:
  __device__ uint32_t Barrier(int stage) const {
    return SharedAddress(&shared_.filled[stage][warp_]);
  }

  __device__ void Copy(uint32_t to, const Kv* keys, int stage) const {
    if (bulk_) {
      if (Lane() != 0) return;
      ArriveExpecting(Barrier(stage), 2 * kTileBytes);
      BulkCopyStreaming(to, keys, kTileBytes, Barrier(stage));
      BulkCopyStreaming(to + kTileBytes, keys + kPageSize * kDim, kTileBytes, Barrier(stage));
      return;
    }
    to += Lane() * 16;
    keys += Lane() * (16 / sizeof(Kv));
#pragma unroll
    for (int byte = 0; byte < kTileBytes; byte += kWarpSize * 16) {
      CopyAsync(to + byte, keys + byte / sizeof(Kv));
      CopyAsync(to + kTileBytes + byte, keys + kPageSize * kDim + byte / sizeof(Kv));
    }
  }

  DecodeShared<kDim>& shared_;
  const int warp_;
  const bool bulk_;
  unsigned pending_ = 0;  // These three have a bit for each stage.
  unsigned phases_ = 0;
  unsigned out_of_turn_ = 0;
};

// Finds a warp's quarter of successive pages, up to slot `end`.
template <int kDim, typename Kv>
class PageFinder {
 public:
  __device__ PageFinder(const Cursor<Kv>& cursor, int end) : cursor_(cursor), end_(end) {}

  // Whether the next quarter holds keys of this step's own rows.
  __device__ bool NextIsFresh() const {
    const AttentionChunk& chunk = cursor_.strip.queries.chunk;
    return !Ended() && cursor_.HasKeyFrom(chunk.num_keys - chunk.num_rows);
  }

  // The address of the next quarter's keys, or null if none of them is wanted.
  __device__ const Kv* Next(const AttentionProblem& problem) {
    if (Ended()) return nullptr;
    const Kv* keys = nullptr;
    if (cursor_.HasKeySeen()) {
      const Queries& queries = cursor_.strip.queries;
      const unsigned key = cursor_.key;
      const int page = LookUp(problem, queries.chunk, key / kPageSize);
      keys = PageTile<kDim, Kv>(problem, page, queries.kv_head, KvPart::kKeys) +
             key % kPageSize * kDim;
    }
    cursor_.Skip(1);
    if (Ended() && cursor_.NextStripBegin() < end_) cursor_.NextStrip(problem);
    return keys;
  }

 private:
  __device__ bool Ended() const { return cursor_.slot >= min(end_, cursor_.strip.end); }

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

  Cursor<Kv> cursor_;
  int end_;
  const AttentionChunk* held_chunk_ = nullptr;
  int held_first_ = 0;
  int held_entry_ = 0;
};

// Stale 16-bit values must become zeros, since a weight of zero would not cancel a NaN.
template <typename T, int kDim, typename Kv>
__device__ void AttendQuarter(const AttentionProblem& problem, const Cursor<Kv>& cursor,
                              uint32_t buffer, WarpAttention<T, kDim, Kv>& attention) {
  const auto pair_mask = [&](int offset) {
    const unsigned at = cursor.key + Lane() % 4 * 2 + offset - cursor.keys.begin;
    const unsigned count = cursor.keys.end - cursor.keys.begin;
    return (at < count ? 0xFFFFU : 0) | (at + 1 < count ? 0xFFFF0000U : 0);
  };
  const uint32_t masks[] = {pair_mask(0), pair_mask(8)};
  const auto clean = [&](uint32_t(&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] &= masks[i % 2];
  };
  attention.template Attend<kWarpKeys<Kv>>(
      problem, buffer, buffer + QuarterRing<kDim, Kv>::kTileBytes, cursor.key, true, clean);
}

// No buffer is free until the queries have come, so memory would stand idle. Meanwhile it brings
// this many further quarters into L2, which saves 2 us.
constexpr int kQuartersAhead = 2;

// Fills the ring while the preceding kernel runs, then waits for that kernel and loads the queries.
// Buffers that hold this step's own keys are filled again, this time from L2.
template <typename T, int kDim, typename Kv>
__device__ void StartStreaming(const AttentionProblem& problem, const Queries& queries,
                               PageFinder<kDim, Kv>& finder, QuarterRing<kDim, Kv>& ring,
                               WarpAttention<T, kDim, Kv>& attention) {
  unsigned fresh_stages = 0;
  uint64_t source = 0;  // Lane i holds that of the i-th quarter.
#pragma unroll 1
  for (int stage = 0; stage < ring.kStages; ++stage) {
    fresh_stages |= finder.NextIsFresh() << stage;
    const Kv* keys = finder.Next(problem);
    ring.Fill(stage, keys);
    if (Lane() == stage) source = reinterpret_cast<uint64_t>(keys);
  }
  PageFinder<kDim, Kv> scout = finder;
#pragma unroll 1
  for (int ahead = 0; ahead < kQuartersAhead; ++ahead) {
    const Kv* keys = scout.Next(problem);
    if (Lane() == ring.kStages + ahead) source = reinterpret_cast<uint64_t>(keys);
  }
  attention.Start(problem, queries);
  const auto inputs = attention.FindQueries(problem, queries);
  ring.Reopen(fresh_stages);

  AwaitPredecessor();
  AdmitSuccessor();
  attention.LoadQueries(inputs);
  for (unsigned left = fresh_stages; left != 0; left &= left - 1) {
    const int stage = __ffs(left) - 1;
    ring.Fill(stage, reinterpret_cast<const Kv*>(__shfl_sync(kAllLanes, source, stage)));
  }
  if (Lane() >= ring.kStages) ring.Prefetch(reinterpret_cast<const Kv*>(source));
}

// ---- Finishing a strip. ----

// A strip has one Partial for each pair of dims of each query.
template <int kDim>
__device__ int NumPairs(const AttentionProblem& problem, const Strip& strip) {
  return min(strip.queries.Count(problem), kQueriesPerWarp) * (kDim / 2);
}

template <int kDim>
__device__ void* OutputOf(const AttentionProblem& problem, const Queries& queries, unsigned pair) {
  return queries.Output<kDim>(problem, queries.At(problem, pair / (kDim / 2)),
                              pair % (kDim / 2) * 2);
}

// Merges the block's warps through the buffers of `stage`. The result goes to `mail`, or, if that
// is null because the strip is the block's alone, to the output.
template <typename T, int kDim, typename Kv>
__device__ void MergeWarps(const AttentionProblem& problem, const Strip& strip,
                           const WarpAttention<T, kDim, Kv>& attention, DecodeShared<kDim>& shared,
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
    for (int pair = 0; pair < kDim / 8; ++pair) {
      const int dim = 2 * attention.PairOffset(pair) + 2 * attention.LanePair();
      shared.Sums(stage, warp, query, dim) = attention.SumsOf(half, pair);
    }
  }
  __syncthreads();
  // Two neighbouring pairs a thread, which share their weights.
#pragma unroll 1
  for (unsigned pair = 2 * threadIdx.x; pair < NumPairs<kDim>(problem, strip);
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

constexpr int kMailsInFlight = 8;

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
       pair < NumPairs<kDim>(problem, strip); pair += sharers.count * pairs_per_block) {
    auto* out = static_cast<uint32_t*>(OutputOf<kDim>(problem, strip.queries, pair));
    asm volatile("" : "+l"(out));  // Worked out before the wait rather than after it.
    Partial merged = Collect(mail + sharers.first, sharers.count, pair, member, lanes);
    for (int mask = 1; mask < lanes; mask *= 2) {
      merged = Merge<2>({merged, FromOtherLane(merged, mask)});
    }
    if (member == 0) *out = Finish<T>(merged);
  }
}

template <typename T, int kDim, typename Kv>
__global__ void __launch_bounds__(kDecodeThreads)
    DecodeKernel(const __grid_constant__ AttentionProblem problem, const AttentionChunk* chunks,
                 int num_chunks, BlockMail* mail, Arch arch) {
  extern __shared__ __align__(128) uint8_t decode_shared[];
  auto& shared = *reinterpret_cast<DecodeShared<kDim>*>(decode_shared);
  const int warp = Warp();
  QuarterRing<kDim, Kv> ring(shared, warp, arch);
  const Partition<Kv> partition(problem, chunks, num_chunks);
  if (partition.IsIdle()) return AwaitPredecessor();
  Cursor<Kv> cursor = partition.First();
  const int begin = cursor.slot;
  const int end = partition.End(cursor);
  if (begin >= end) return AwaitPredecessor();
  const Strip first_strip = cursor.strip;
  const Sharers first_sharers = partition.SharersOf(first_strip);

  PageFinder<kDim, Kv> finder(cursor, end);
  WarpAttention<T, kDim, Kv> attention;
  StartStreaming(problem, first_strip.queries, finder, ring, attention);
  for (int stage = 0;; stage = stage + 1 == ring.kStages ? 0 : stage + 1) {
    ring.Await(stage);
    if (cursor.HasKeySeen()) AttendQuarter(problem, cursor, ring.Buffer(stage), attention);
    __syncwarp();
    cursor.Skip(1);
    if (cursor.slot == end || cursor.slot == cursor.strip.end) {
      const Strip done = cursor.strip;
      const bool more = cursor.NextStripBegin() < end;
      if (more) {
        cursor.NextStrip(problem);
        attention.LoadQueries(attention.FindQueries(problem, cursor.strip.queries));
      }
      Mailbox* box = done.end > end ? mail[blockIdx.x].begun : nullptr;
      if (done.begin < begin) box = mail[blockIdx.x].continued;
      MergeWarps(problem, done, attention, shared, stage, warp, box);
      if (!more) break;
      ring.FenceWrites();
      __syncthreads();
      attention.Start(problem, cursor.strip.queries);
    }
    ring.Fill(stage, finder.Next(problem));
  }

  if (first_sharers.count > 1) MergeBlocks<T, kDim>(problem, first_strip, first_sharers, mail);
  if (cursor.strip.begin > begin && cursor.strip.end > end) {
    MergeBlocks<T, kDim>(problem, cursor.strip, partition.SharersOf(cursor.strip), mail);
  }
}

}  // namespace

size_t DecodeWorkspaceBytes(const Queue& queue) {
  return queue.num_sms * BlocksPerSm(64) * sizeof(BlockMail);
}

void DecodeAttention(const Queue& queue, const AttentionParams& params,
                     const AttentionChunk* chunks, int num_chunks, void* workspace) {
  if (num_chunks == 0) return;
  WithTypeAndHeadDim(params, [&](auto type, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    const Grid grid = {dim3(queue.num_sms * BlocksPerSm(kDim)), kDecodeThreads,
                       sizeof(DecodeShared<kDim>)};
    using T = decltype(type);
    const auto kernel =
        params.fp8_cache ? DecodeKernel<T, kDim, Fp8> : DecodeKernel<T, kDim, uint16_t>;
    Launch(queue, kernel, grid, AttentionProblem(params), chunks, num_chunks,
           static_cast<BlockMail*>(workspace), queue.arch);
  });
}

}  // namespace nibble::cuda
