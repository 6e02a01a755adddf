// What the attention kernels share: finding queries and keys, and the online softmax.
//
// A warp holds 16 queries in the fragment layout of the tensor cores. Lane l has queries l / 4 and
// l / 4 + 8 (its two "halves"); element i of an array of sums is half i / 2 % 2, and column
// 8 (i / 4) + 2 (l % 4) + i % 2.
#pragma once

#include <cmath>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/fp8.cuh"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

constexpr int kQueriesPerWarp = 16;

// Stands for the largest of no scores. It is finite so that differences of two are never NaN.
constexpr float kNoScore = -1e30F;

// AttentionParams, and what the host derives from it once.
struct AttentionProblem : AttentionParams {
  explicit AttentionProblem(const AttentionParams& params)
      : AttentionParams(params),
        group(shape.num_heads / shape.num_kv_heads),
        group_reciprocal((0x7FFFFFFFU + group) / group),
        log2_scale(shape.scale * static_cast<float>(M_LOG2E)),
        inverse_scale(1 / shape.scale) {}

  // query / group, without a division.
  __device__ int RowOf(unsigned query) const { return __umulhi(2 * query, group_reciprocal); }

  int group;
  unsigned group_reciprocal;  // 2^31 / group, rounded up.
  float log2_scale;
  float inverse_scale;
};

template <int kValue>
using Int = std::integral_constant<int, kValue>;

// Calls visit(T{}, Int<head_dim>{}).
template <typename Visit>
void WithTypeAndHeadDim(const AttentionParams& params, Visit visit) {
  CheckAttentionShape(params.shape);
  WithType(params.dtype, [&](auto type) {
    if (params.shape.head_dim == 64) visit(type, Int<64>{});
    if (params.shape.head_dim == 96) visit(type, Int<96>{});
    if (params.shape.head_dim == 128) visit(type, Int<128>{});
    if (params.shape.head_dim == 256) visit(type, Int<256>{});
  });
}

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the whole warp has the same value.
__device__ inline int Warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

__device__ inline float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

struct KeyRange {
  int begin;
  int end;
};

// The keys that any of the chunk's rows from `first` to `last` sees.
__device__ inline KeyRange KeysSeen(const AttentionShape& shape, const AttentionChunk& chunk,
                                    int first, int last) {
  const int start = chunk.num_keys - chunk.num_rows;
  return {shape.window > 0 ? max(start + first - shape.window + 1, 0) : 0,
          shape.causal ? start + last + 1 : chunk.num_keys};
}

// The keys outside this range may be anything, or on no page at all.
__device__ inline KeyRange KeysSeen(const AttentionShape& shape, const AttentionChunk& chunk) {
  return KeysSeen(shape, chunk, 0, chunk.num_rows - 1);
}

struct Query {
  int row;  // Within the chunk.
  int head;
};

// A chunk's queries for one KV head, from `first` on. Past the last, it repeats.
struct Queries {
  AttentionChunk chunk;
  int kv_head;
  int first;

  __device__ int Count(const AttentionProblem& problem) const {
    return chunk.num_rows * problem.group - first;
  }

  __device__ Query At(const AttentionProblem& problem, int index) const {
    const unsigned query = first + min(index, Count(problem) - 1);
    const int row = problem.RowOf(query);
    return {row, static_cast<int>(query) + (kv_head - row) * problem.group};
  }

  // The keys that any of the first `count` sees.
  __device__ KeyRange KeysSeenByAny(const AttentionProblem& problem, int count) const {
    return KeysSeen(problem.shape, chunk, At(problem, 0).row, At(problem, count - 1).row);
  }

  // The keys that each of the first `count` sees.
  __device__ KeyRange KeysSeenByAll(const AttentionProblem& problem, int count) const {
    return KeysSeen(problem.shape, chunk, At(problem, count - 1).row, At(problem, 0).row);
  }

  template <int kDim>
  __device__ const uint16_t* Input(const AttentionProblem& problem, Query query) const {
    const size_t row = chunk.first_row + query.row;
    return static_cast<const uint16_t*>(problem.queries) +
           (row * problem.shape.num_heads + query.head) * kDim;
  }

  template <int kDim>
  __device__ void* Output(const AttentionProblem& problem, Query query, int dim) const {
    return static_cast<uint16_t*>(problem.output.data) +
           problem.output.Index(chunk.first_row + query.row, query.head * kDim + dim);
  }
};

// The bits of a cache element, `Kv` in templates, are uint16_t or this.
using Fp8 = uint8_t;

template <typename Kv>
constexpr bool kIsFp8 = std::is_same_v<Kv, Fp8>;

template <int kDim, typename Kv = uint16_t>
__device__ inline const Kv* PageTile(const AttentionProblem& problem, int page, int kv_head,
                                     KvPart part) {
  const KvCache layout = {nullptr, problem.shape.num_kv_heads, kDim};
  return static_cast<const Kv*>(problem.cache) + layout.TileStart(page, kv_head, part);
}

// kThreads threads copy the tile of kTokens keys or values that starts at `first_key`. Those
// outside `wanted` arrive as zeros, since a weight of zero would not cancel a NaN.
template <int kDim, int kTokens, int kThreads, int kUnroll = kTokens>
__device__ inline void CopyTile(uint32_t to, const uint16_t* from, int thread, int first_key,
                                KeyRange wanted) {
  constexpr int kPieces = kTokens * kDim / 8;
  static_assert(kPieces % kThreads == 0);
#pragma unroll kUnroll
  for (int round = 0; round < kPieces / kThreads; ++round) {
    const unsigned piece = round * kThreads + thread;
    const int key = first_key + piece / kDim * 8 + piece / (KvPanelDims(kDim) / 8) % 8;
    CopyAsync(to + piece * 16, from + piece * 8, key >= wanted.begin && key < wanted.end);
  }
}

// Expands one 16-byte piece of the fp8 tile `from` into its two places in the 16-bit tile `to`.
template <typename T, int kDim>
__device__ inline void ExpandPiece(uint16_t* to, const Fp8* from, unsigned piece) {
  const uint4 bytes = reinterpret_cast<const uint4*>(from)[piece];
  const int token = piece / (kDim / 2) * 8 + piece % 8;
  const int at = KvTileIndex(kDim, token, piece % (kDim / 2) / 8 * 16);
  *reinterpret_cast<uint4*>(to + at) = ExpandFp8Octet<T>(bytes.x, bytes.y);
  *reinterpret_cast<uint4*>(to + (at ^ 8)) = ExpandFp8Octet<T>(bytes.z, bytes.w);
}

// The softmax of a warp's queries, over keys that come a tile at a time. Scores are dot products,
// not yet scaled.
class OnlineSoftmax {
 public:
  __device__ void Start(const AttentionProblem& problem, const Queries& queries) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = queries.At(problem, Lane() / 4 + 8 * half);
      const KeyRange seen = KeysSeen(problem.shape, queries.chunk, query.row, query.row);
      last_key_[half] = seen.end - 1;
      num_seen_[half] = seen.end - seen.begin;
      slope_[half] =
          problem.alibi_slopes ? problem.alibi_slopes[query.head] * problem.inverse_scale : 0;
      largest_[half] = kNoScore;
      sum_[half] = 0;
    }
  }

  // Distances count from the last key seen; a softmax ignores a shift of all its scores.
  template <int kCount>
  __device__ void AddAlibi(float (&scores)[kCount], int first_key) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / 2 % 2;
      const float distance = first_key + Lane() % 4 * 2 - last_key_[half];
      scores[i] += slope_[half] * (distance + (i / 4 * 8 + i % 2));
    }
  }

  template <int kCount>
  __device__ void HideUnseen(float (&scores)[kCount], int first_key) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int half = i / 2 % 2;
      const unsigned age = last_key_[half] - first_key - Lane() % 4 * 2 - (i / 4 * 8 + i % 2);
      if (age >= num_seen_[half]) scores[i] = -INFINITY;
    }
  }

  // Turns scores into weights. Sums of earlier tiles must then go through Rescale.
  template <int kCount>
  __device__ void Weigh(float (&scores)[kCount], float log2_scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {largest_[half], kNoScore};
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        tops[0] = fmaxf(tops[0], scores[i]);
        tops[1] = fmaxf(tops[1], scores[i + 1]);
      }
      float top = fmaxf(tops[0], tops[1]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      shrink_[half] = Exp2((largest_[half] - top) * log2_scale);
      largest_[half] = top;
      sum_[half] *= shrink_[half];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = Exp2(fmaf(scores[i], log2_scale, -largest_[i / 2 % 2] * log2_scale));
      sum_[i / 2 % 2] += scores[i];
    }
  }

  template <int kCount>
  __device__ void Rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= shrink_[i / 2 % 2];
  }

  __device__ float Largest(int half) const { return largest_[half]; }

  // The sum of a query's weights. The whole warp calls it.
  __device__ float Total(int half) const {
    const float pair = sum_[half] + __shfl_xor_sync(kAllLanes, sum_[half], 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }

 private:
  int last_key_[2];
  unsigned num_seen_[2];
  float slope_[2];
  float largest_[2];
  float sum_[2];  // Of this lane's columns.
  float shrink_[2];
};

// Weights in the layout of sums become the first operand of the product with the values.
template <typename T, int kCount>
__device__ inline void PackWeights(const float (&weights)[kCount],
                                   uint32_t (&packed)[kCount / 8][4]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    packed[i / 8][i / 2 % 4] = PackPair<T>(weights[i], weights[i + 1]);
  }
}

// PrefillAttention on Hopper, for head sizes 64 and 128.
void PrefillWithWgmma(const Queue& queue, const AttentionProblem& problem, const PrefillTile* tiles,
                      int num_tiles);

}  // namespace nibble::cuda
