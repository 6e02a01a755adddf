// One thread that runs tasks in order. Everything that happens to a generation call, whether in
// gRPC, a worker or the engine, becomes a task here, so the calls need no locks.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace nibble {

class TaskLoop {
 public:
  // When a task is due, and its number. Those start at 1, so an empty ticket names no task.
  using Ticket = std::pair<std::chrono::steady_clock::time_point, uint64_t>;

  TaskLoop();
  ~TaskLoop() { Stop(); }

  // Runs the tasks that are due, and never the others.
  void Stop();

  // From any thread. `task` must not throw.
  Ticket Post(std::function<void()> task, std::chrono::milliseconds delay = {});
  // Drops the task, unless it has begun.
  void Cancel(Ticket ticket);

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Ticket, std::function<void()>> tasks_;
  uint64_t num_posted_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace nibble
