// Persistent threads that share out loops. Work is claimed, never assigned, so a loop waits only
// for threads that are running part of it, and not for one whose core another process has taken.
#pragma once

#include <atomic>
#include <climits>
#include <condition_variable>
#include <exception>
#include <mutex>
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

  // Covers [0, count) with calls body(begin, end). Ranges start long, so that each thread reads one
  // stream of memory, and shrink to `grain`, so that all finish together.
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

  void Run(int count, int min_claim, int max_claim, const void* body, Invoker invoker);
  void Work(int thread);
  void Serve(int thread);
  void Stop();

  const int num_threads_;

  // A thread reads these only while it holds a claim, which keeps the loop from ending.
  const void* body_ = nullptr;
  Invoker invoker_ = nullptr;
  int count_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;

  // A late thread may size its claim by an earlier loop's limits, which does no harm.
  alignas(kCacheLine) std::atomic<int> num_unclaimed_ = 0;
  std::atomic<int> min_claim_ = 1;
  std::atomic<int> max_claim_ = 1;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) std::atomic<int> num_unfinished_ = 0;

  alignas(kCacheLine) Signal started_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace nibble::cpu
