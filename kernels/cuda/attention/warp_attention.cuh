// One warp's attention with mma.sync: 16 queries in registers, against tiles in shared memory.
#pragma once

#include "kernels/cuda/attention/common.cuh"

namespace nibble::cuda {

// Of every 16 dims, lane l has the pairs that start at 2 (l % 4) and 8 further on. From fp8 tiles a
// lane is handed bytes of four neighbouring dims instead, so its queries and sums follow suit.
template <typename T, int kDim, typename Kv = uint16_t>
struct WarpAttention {
  uint32_t query[kDim / 16][4];
  float sums[kDim / 2];  // Of values, weighted but not yet divided by the total weight.
  OnlineSoftmax softmax;

  __device__ void Start(const AttentionProblem& problem, const Queries& queries) {
    softmax.Start(problem, queries);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i] = 0;
  }

  // A lane's pair number `pair`, of kDim / 8, is pair LanePair() + PairOffset(pair) of the head.
  __device__ static int LanePair() { return Lane() % 4 * (kIsFp8<Kv> ? 2 : 1); }
  static constexpr int PairOffset(int pair) {
    return kIsFp8<Kv> ? pair / 2 * 8 + pair % 2 : pair * 4;
  }

  __device__ float2 SumsOf(int half, int pair) const {
    const int first = PairOffset(pair) + 2 * half;
    return {sums[first], sums[first + (kIsFp8<Kv> ? 4 : 1)]};
  }

  // Where this lane's parts of the queries start.
  struct Inputs {
    const uint32_t* halves[2];
  };

  __device__ static Inputs FindQueries(const AttentionProblem& problem, const Queries& queries) {
    const auto find = [&](int index) {
      const uint16_t* input = queries.Input<kDim>(problem, queries.At(problem, index));
      return reinterpret_cast<const uint32_t*>(input) + LanePair();
    };
    return {{find(Lane() / 4), find(Lane() / 4 + 8)}};
  }

  __device__ void LoadQueries(const Inputs& inputs) {
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i)
      query[i / 4][i % 4] = __ldca(inputs.halves[i % 2] + PairOffset(i / 2));
  }

  // `keys` and `values` are tiles of kKeys tokens. Unless `mask`, every query sees them all.
  // `clean(fragment)` may change each 16 x 16 fragment of 16-bit values before it is used.
  template <int kKeys, typename Clean>
  __device__ void Attend(const AttentionProblem& problem, uint32_t keys, uint32_t values,
                         int first_key, bool mask, Clean clean) {
    float scores[kKeys / 2] = {};
    if constexpr (kIsFp8<Kv>) {
      ScoreFp8(scores, keys);
    } else {
      Score<kKeys>(scores, keys);
    }
    if (problem.alibi_slopes) softmax.AddAlibi(scores, first_key);
    if (mask) softmax.HideUnseen(scores, first_key);
    softmax.Weigh(scores, problem.log2_scale);
    softmax.Rescale(sums);
    uint32_t weights[kKeys / 16][4];
    PackWeights<T>(scores, weights);
    if constexpr (kIsFp8<Kv>) {
      AddFp8Values(weights, values);
    } else {
      AddValues<kKeys>(weights, values, clean);
    }
  }

 private:
  template <int kKeys>
  __device__ void Score(float (&scores)[kKeys / 2], uint32_t keys) const {
    const int key_start = KvTileIndex(kDim, Lane() / 16 * 8 + Lane() % 8, Lane() & 8);
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        LoadMatrices(b, keys + Offset(key_start, key, dim));
        Mma<T>(scores + key / 2, query[dim / 16], b[0], b[1]);
        Mma<T>(scores + key / 2 + 4, query[dim / 16], b[2], b[3]);
      }
    }
  }

  template <int kKeys, typename Clean>
  __device__ void AddValues(const uint32_t (&weights)[kKeys / 16][4], uint32_t values,
                            Clean clean) {
    const int value_start = KvTileIndex(kDim, Lane() % 16, Lane() / 16 * 8);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 16) {
        uint32_t b[4];
        LoadMatricesTransposed(b, values + Offset(value_start, key, dim));
        clean(b);
        Mma<T>(sums + dim / 2, weights[key / 16], b[0], b[1]);
        Mma<T>(sums + dim / 2 + 4, weights[key / 16], b[2], b[3]);
      }
    }
  }

  // An fp8 tile has 32 tokens, and one load takes 16 dims of them all.
  __device__ void ScoreFp8(float (&scores)[16], uint32_t keys) const {
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      uint32_t b[4];
      LoadMatrices(b, keys + KvTileIndex(kDim, Lane(), dim, true));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Mma<T>(scores + 4 * i, query[dim / 16], ExpandFp8Pair<T, 0, 1>(b[i]),
               ExpandFp8Pair<T, 2, 3>(b[i]));
      }
    }
  }

  // Transposed, a register has two dims of two tokens. Even dims make one product, odd ones
  // another.
  __device__ void AddFp8Values(const uint32_t (&weights)[2][4], uint32_t values) {
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      uint32_t b[4];
      LoadMatricesTransposed(b, values + KvTileIndex(kDim, Lane(), dim, true));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Mma<T>(sums + dim / 2, weights[i / 2], ExpandFp8Pair<T, 0, 2>(b[i]),
               ExpandFp8Pair<T, 0, 2>(b[i + 1]));
        Mma<T>(sums + dim / 2 + 4, weights[i / 2], ExpandFp8Pair<T, 1, 3>(b[i]),
               ExpandFp8Pair<T, 1, 3>(b[i + 1]));
      }
    }
  }

  // In bytes: the element that lies `key` tokens and `dim` dims, both multiples of 16, past element
  // `start` of a tile's first 16 x 16. In this form all but the XOR folds into an immediate.
  __device__ static uint32_t Offset(int start, int key, int dim) {
    constexpr int kWidth = KvPanelDims(kDim);
    return 2 * (start ^ (dim % kWidth)) + 2 * KvTileIndex(kDim, key, dim / kWidth * kWidth);
  }
};

}  // namespace nibble::cuda
