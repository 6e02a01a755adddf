// Timing for the CPU benchmarks, and the limit that they are judged against.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <vector>

#include "kernels/cpu/context.h"
#include "kernels/cpu/memory.h"

namespace nibble::bench {

// One thread is timed by its own CPU clock, which other processes disturb less; several by the
// wall.
class Timer {
 public:
  explicit Timer(int num_threads)
      : clock_(num_threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC) {}

  template <typename Work>
  double Once(const Work& work) const {
    const double start = Now();
    work();
    return Now() - start;
  }

  template <typename Work>
  double Median(int repeats, const Work& work) const {
    std::vector<double> seconds(repeats);
    for (double& sample : seconds) sample = Once(work);
    std::sort(seconds.begin(), seconds.end());
    return seconds[repeats / 2];
  }

 private:
  double Now() const {
    timespec now = {};
    clock_gettime(clock_, &now);
    return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
  }

  clockid_t clock_;
};

// Reads one word of every cache line, in `kStreams` interleaved streams. Some processors are faster
// if lines are fetched ahead and marked as not worth keeping, and others much slower.
template <size_t kStreams, bool kFetches = false>
uint64_t TouchLines(const uint64_t* words, size_t count) {
  constexpr size_t kWordsPerLine = cpu::kCacheLine / sizeof(uint64_t);
  constexpr size_t kWordsAhead = 1024 / kStreams;
  uint64_t sum = 0;
  for (size_t i = 0; i < count / kStreams; i += kWordsPerLine) {
#pragma GCC unroll 8
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const uint64_t* word = words + stream * (count / kStreams) + i;
      if (kFetches) __builtin_prefetch(word + kWordsAhead, 0, 0);
      sum += *word;
    }
  }
  return sum;
}

// Bytes a second from an array far larger than any cache, by the best of several ways to read it.
inline double MeasureReadBandwidth(cpu::ThreadPool& pool, const Timer& timer) {
  constexpr int kPieces = 256;
  // Not a power of two, or the streams would meet in the same sets of the caches.
  constexpr size_t kPieceWords = size_t{8} * 8 * 8200;
  constexpr size_t kBytes = kPieces * kPieceWords * sizeof(uint64_t);
  const auto words = cpu::MapArray<uint64_t>(kPieces * kPieceWords);
  std::memset(words.get(), 1, kBytes);
  std::atomic<uint64_t> sink = 0;
  double best = 0;
  for (const auto touch : {TouchLines<1>, TouchLines<2>, TouchLines<4>, TouchLines<8>,
                           TouchLines<1, true>, TouchLines<4, true>}) {
    const double seconds = timer.Median(5, [&] {
      pool.ForEach(kPieces, [&](int piece, int /*thread*/) {
        sink += touch(&words[piece * kPieceWords], kPieceWords);
      });
    });
    best = std::max(best, kBytes / seconds);
  }
  std::printf("memory reads %.1f GB/s\n", best / 1e9);
  return best;
}

}  // namespace nibble::bench
