// How loops that wait for memory ask for their data ahead of its use. Processors disagree: a
// style that is best on one can halve another's speed.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace nibble::cpu {
namespace {

// How far ahead of its loads a stream of weights is fetched: some times the latency of each way.
constexpr int kFromMemoryBytes = 8192;
constexpr int kFromSecondCacheBytes = 1024;
constexpr int kSparseFetchBytes = 6144;

// For quantized weights, and for a few queries over the KV cache.
enum class FetchStyle : uint8_t {
  // By way of the second cache, so that the first one's short queue does not wait for memory.
  kTwoSteps,
  // Zen 4: the same, but a lone token fetches one line of each block. More disturb the processor's
  // own prefetchers.
  kSparse,
  // From Zen 5 on: straight to the first cache, and marked as not worth keeping.
  kDirect,
};

NIBBLE_INLINE FetchStyle BestFetchStyle() {
#ifdef __AVX512F__  // No AMD before Zen 4 has it.
  if (__builtin_cpu_is("amdfam19h")) return FetchStyle::kSparse;
  if (__builtin_cpu_is("amd")) return FetchStyle::kDirect;
#endif
  return FetchStyle::kTwoSteps;
}

// The second cache keeps more requests in flight than the first.
NIBBLE_INLINE void FetchToSecondCache(const void* line) { __builtin_prefetch(line, 0, 2); }

NIBBLE_INLINE void FetchDirectly(const void* line) { __builtin_prefetch(line, 0, 0); }

NIBBLE_INLINE void FetchInTwoSteps(const uint8_t* position) {
  FetchToSecondCache(position + kFromMemoryBytes);
  __builtin_prefetch(position + kFromSecondCacheBytes);
}

// kLines of a quantized panel that is now read at `position`.
template <int kLines>
NIBBLE_INLINE void FetchLines(FetchStyle style, const uint8_t* position) {
  if (style == FetchStyle::kDirect) {
    NIBBLE_FOR(line, kLines) FetchDirectly(position + kFromMemoryBytes + line * kCacheLine);
  } else {
    NIBBLE_FOR(line, kLines) FetchInTwoSteps(position + line * kCacheLine);
  }
}

// Without a second step: for loops with work enough to hide the second cache's latency.
NIBBLE_INLINE void FetchFromMemory(FetchStyle style, const void* line) {
  if (style == FetchStyle::kDirect) return FetchDirectly(line);
  FetchToSecondCache(line);
}

// A line of results. Other cores have read its last contents, and a store must wait until they
// have all given it up, which takes long if they share no cache with this one. The AVX2 build
// may not assume the instruction for that, and only reads the line.
NIBBLE_INLINE void FetchForWriting(const void* line) { __builtin_prefetch(line, 1, 2); }

}  // namespace
}  // namespace nibble::cpu
