// A few threads for the work on a request that is too slow for a network thread.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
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

}  // namespace nibble
