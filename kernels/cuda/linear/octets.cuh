// Finishing eight neighbouring outputs of one row: the unit in which every output is written.
#pragma once

#include "kernels/cuda/linear/outputs.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

struct alignas(16) Octet {
  float values[8];

  __device__ static Octet Load(const float* from) { return *reinterpret_cast<const Octet*>(from); }
  __device__ void Store(float* to) const { *reinterpret_cast<Octet*>(to) = *this; }
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void Add(const float4& low, const float4& high) {
    const float addends[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += addends[i];
  }

  __device__ float SumOfSquares() const {
    float sum = 0;
#pragma unroll
    for (float value : values) sum += value * value;
    return sum;
  }

  template <typename T>
  __device__ void StoreAs(void* base, size_t index) const {
    *reinterpret_cast<uint4*>(static_cast<T*>(base) + index) = {
        PackPair<T>(values[0], values[1]), PackPair<T>(values[2], values[3]),
        PackPair<T>(values[4], values[5]), PackPair<T>(values[6], values[7])};
  }
};

// The sum over each aligned run of `lanes` lanes, a power of two.
__device__ inline float SumOverLanes(float value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__device__ inline SquareSum ToSquareSum(float sum) { return __float2ull_rn(sum / kSquareSumUnit); }

template <typename T>
__device__ inline void StoreScaled(const NormInput& norm, int row, int col, Octet values,
                                   const Octet& gain) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= gain[i];
  values.StoreAs<T>(norm.scaled.data, norm.scaled.Index(row, col));
}

__device__ inline float Activate(Activation activation, float x) {
  // GELU's 0.5 (1 + tanh(u)) is the sigmoid of 2u.
  const float gate = activation == Activation::kSilu ? x : x * (1.59576912F + 0.07135482F * x * x);
  return __fdividef(x, 1 + __expf(-gate));
}

template <typename T>
__device__ inline void StoreGated(const GatedOutput& gated, int row, int col, const Octet& sums) {
  float out[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) out[i] = Activate(gated.activation, sums[2 * i]) * sums[2 * i + 1];
  *reinterpret_cast<uint2*>(static_cast<T*>(gated.out.data) + gated.out.Index(row, col / 2)) = {
      PackPair<T>(out[0], out[1]), PackPair<T>(out[2], out[3])};
}

__device__ inline Octet LoadTurns(const AttentionInput& in, int row, int dim) {
  return Octet::Load(reinterpret_cast<const float*>(in.turns) + row * in.cache.head_dim + dim);
}

// `head` counts query heads, then key heads, then value heads.
template <typename T>
__device__ inline void StoreHead(const AttentionInput& in, int row, int slot, int head, int dim,
                                 Octet sums, const Octet& turns) {
  const KvCache& cache = in.cache;
  const int kv_head = head - in.num_heads;
  const bool is_value = kv_head >= cache.num_kv_heads;
  if (!is_value) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float first = sums[i];
      sums[i] = first * turns[i] - sums[i + 1] * turns[i + 1];
      sums[i + 1] = sums[i + 1] * turns[i] + first * turns[i + 1];
    }
  }
  if (kv_head < 0) {
    sums.StoreAs<T>(in.queries,
                    (static_cast<size_t>(row) * in.num_heads + head) * cache.head_dim + dim);
  } else if (slot >= 0) {
    const size_t index =
        cache.Index(slot / kPageSize, kv_head - (is_value ? cache.num_kv_heads : 0),
                    is_value ? KvPart::kValues : KvPart::kKeys, slot % kPageSize, dim);
    sums.StoreAs<T>(cache.data, index);
  }
}

}  // namespace nibble::cuda
