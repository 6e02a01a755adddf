// Persistent threads that share out loops. Each starts on its own part of a loop and then takes
// from the others' parts, so a loop waits only for threads that are running some of it, and not for
// one whose core another process has taken.
#pragma once

#include <atomic>
#include <climits>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "kernels/cpu/layout.h"

namespace nibble::cpu {

// One thread at a time may start loops, and a loop's body may not. The caller works too, as thread
// 0. If a body throws, the loop throws too, once no thread is in it any more.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return num_threads_; }

  // Covers [0, count) with calls body(begin, end). A thread's ranges follow each other, so it reads
  // one stream of memory, and shrink to `grain`, so that all threads finish together.
  template <typename Body>
  void ForRanges(int count, int grain, const Body& body) {
    Run(count, grain, INT_MAX, &body, [](const void* erased, int begin, int end, int /*thread*/) {
      (*static_cast<const Body*>(erased))(begin, end);
    });
  }

  // Calls body(index, thread) for each index in [0, count): for tasks of uneven cost.
  template <typename Body>
  void ForEach(int count, const Body& body) {
    Run(count, 1, 1, &body, [](const void* erased, int begin, int end, int thread) {
      for (int i = begin; i < end; ++i) (*static_cast<const Body*>(erased))(i, thread);
    });
  }

  // Memory that a coming loop will read: about `stride` bytes for each of its `count` indices.
  struct Stream {
    std::span<const uint8_t> readable;  // From the first index on.
    size_t stride = 0;
    int count = 0;
  };

  // From now on, a thread that has to wait spends the time reading its part of this, if it is not
  // null. The stream and its memory must last, unchanged, until a call of ForgetStreams.
  void Expect(const Stream* stream) { expected_.store(stream, std::memory_order_release); }
  // Returns once no thread reads any stream that was expected.
  void ForgetStreams();

 private:
  using Invoker = void (*)(const void* body, int begin, int end, int thread);

  // Lets threads wait for a condition on atomics: spinning briefly, then asleep.
  class Signal {
   public:
    template <typename Condition>
    void Await(bool yield, Condition condition);
    void Notify();

   private:
    std::atomic<int> num_sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  struct alignas(8) Range {
    int32_t begin = 0;
    int32_t end = 0;
  };

  // What is left of one thread's part. It claims from the front, and the others from the back.
  struct alignas(kCacheLine) Part {
    std::atomic<Range> unclaimed;
    alignas(kCacheLine) std::atomic<bool> is_reading_ahead = false;
  };
  static_assert(std::atomic<Range>::is_always_lock_free);

  void Run(int count, int min_claim, int max_claim, const void* body, Invoker invoker);
  void Work(int thread);
  void Drain(Part& part, bool is_own, int thread);
  template <typename Condition>
  void ReadAhead(int thread, Condition should_stop);
  void Serve(int thread);
  void Stop();

  const int num_threads_;

  std::vector<Part> parts_;  // By thread.

  // All that a waiting thread needs to start work is in one cache line.
  alignas(kCacheLine) std::atomic<uint32_t> num_loops_ = 0;
  std::atomic<bool> stopping_ = false;
  // A late thread may size its claim by an earlier loop's limits, which does no harm.
  std::atomic<int> min_claim_ = 1;
  std::atomic<int> max_claim_ = 1;
  // A thread reads these only while it holds a claim, which keeps the loop from ending.
  const void* body_ = nullptr;
  Invoker invoker_ = nullptr;

  alignas(kCacheLine) std::atomic<int> num_unfinished_ = 0;

  alignas(kCacheLine) std::atomic<const Stream*> expected_ = nullptr;

  alignas(kCacheLine) Signal started_;
  Signal finished_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace nibble::cpu
