// One thread that runs tasks in order. Everything that happens to a generation call, whether in
// gRPC, a worker or the engine, becomes a task here, so the calls need no locks.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace nibble {

class TaskLoop {
 public:
  TaskLoop();
  ~TaskLoop() { Stop(); }

  // Runs the tasks that are due, and never the others.
  void Stop();

  // From any thread. `task` must not throw.
  void Post(std::function<void()> task, std::chrono::milliseconds delay = {});

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<std::chrono::steady_clock::time_point, std::function<void()>> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace nibble
