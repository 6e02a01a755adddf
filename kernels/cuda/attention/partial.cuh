// Attention over some of a query's keys: merging such results, and handing them to another block.
#pragma once

#include "kernels/cuda/attention/common.cuh"

namespace nibble::cuda {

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

__device__ inline Partial FromOtherLane(const Partial& mine, int lane_mask) {
  const auto swap = [&](float value) { return __shfl_xor_sync(kAllLanes, value, lane_mask); };
  return {swap(mine.largest), swap(mine.total), {swap(mine.sums.x), swap(mine.sums.y)}};
}

// Both dims of the output, once `whole` covers every key.
template <typename T>
__device__ uint32_t Finish(const Partial& whole) {
  const float scale = __fdividef(1, whole.total);
  return PackPair<T>(whole.sums.x * scale, whole.sums.y * scale);
}

// A place for one Partial in global memory: zero when empty, and marked full by the sign bit of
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

}  // namespace nibble::cuda
