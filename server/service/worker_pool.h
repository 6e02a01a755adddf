// A few threads for the work on a request that is too slow for a network thread.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace nibble {

class WorkerPool {
 public:
  WorkerPool(int num_threads, size_t max_waiting);
  // Runs the tasks that still wait.
  ~WorkerPool();

  // Throws Error(kOverloaded) if `max_waiting` tasks wait already.
  void Post(std::function<void()> task);

 private:
  void Work();

  const size_t max_waiting_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

// Two pools: tokenizing megabytes takes seconds, for which ordinary requests should not wait.
class WorkerLanes {
 public:
  static constexpr size_t kLargeInputBytes = size_t{1} << 20;
  static constexpr size_t kMaxWaitingTasks = 4096;

  explicit WorkerLanes(int num_threads_each)
      : ordinary_(num_threads_each, kMaxWaitingTasks), large_(num_threads_each, kMaxWaitingTasks) {}

  void Post(std::function<void()> task, size_t input_bytes) {
    (input_bytes < kLargeInputBytes ? ordinary_ : large_).Post(std::move(task));
  }

 private:
  WorkerPool ordinary_;
  WorkerPool large_;
};

}  // namespace nibble
