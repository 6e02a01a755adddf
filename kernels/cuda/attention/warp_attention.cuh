// One warp's attention with mma.sync: 16 queries in registers, against tiles in shared memory.
#pragma once

#include "kernels/cuda/attention/common.cuh"

namespace nibble::cuda {

template <typename T, int kDim>
struct WarpAttention {
  uint32_t query[kDim / 16][4];
  float sums[kDim / 2];  // Of values, weighted but not yet divided by the total weight.
  OnlineSoftmax softmax;

  __device__ void Start(const AttentionProblem& problem, const Queries& queries) {
    softmax.Start(problem, queries);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums[i] = 0;
  }

  // Where this lane's parts of the queries start.
  struct Inputs {
    const uint32_t* halves[2];
  };

  __device__ static Inputs FindQueries(const AttentionProblem& problem, const Queries& queries) {
    const auto find = [&](int index) {
      const uint16_t* input = queries.Input<kDim>(problem, queries.At(problem, index));
      return reinterpret_cast<const uint32_t*>(input) + Lane() % 4;
    };
    return {{find(Lane() / 4), find(Lane() / 4 + 8)}};
  }

  __device__ void LoadQueries(const Inputs& inputs) {
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i)
      query[i / 4][i % 4] = __ldca(inputs.halves[i % 2] + i / 2 * 4);
  }

  // `keys` and `values` are tiles of kKeys tokens. Unless `mask`, every query sees them all.
  // `clean(fragment)` may change each 16 x 16 fragment of values before it is used.
  template <int kKeys, typename Clean>
  __device__ void Attend(const AttentionProblem& problem, uint32_t keys, uint32_t values,
                         int first_key, bool mask, Clean clean) {
    float scores[kKeys / 2] = {};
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

    if (problem.alibi_slopes) softmax.AddAlibi(scores, first_key);
    if (mask) softmax.HideUnseen(scores, first_key);
    softmax.Weigh(scores, problem.log2_scale);
    softmax.Rescale(sums);
    uint32_t weights[kKeys / 16][4];
    PackWeights<T>(scores, weights);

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

  // In bytes: the element that lies `key` tokens and `dim` dims, both multiples of 16, past element
  // `start` of a tile's first 16 x 16. In this form all but the XOR folds into an immediate.
  __device__ static uint32_t Offset(int start, int key, int dim) {
    constexpr int kWidth = KvPanelDims(kDim);
    return 2 * (start ^ (dim % kWidth)) + 2 * KvTileIndex(kDim, key, dim / kWidth * kWidth);
  }
};

}  // namespace nibble::cuda
