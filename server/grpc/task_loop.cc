#include "server/grpc/task_loop.h"

#include <utility>

namespace nibble {

TaskLoop::TaskLoop() : thread_([this] { Run(); }) {}

void TaskLoop::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

TaskLoop::Ticket TaskLoop::Post(std::function<void()> task, std::chrono::milliseconds delay) {
  // Notifies under the lock, since the task may be the last thing that keeps this loop alive.
  const std::lock_guard lock(mutex_);
  const Ticket ticket(std::chrono::steady_clock::now() + delay, ++num_posted_);
  const auto added = tasks_.emplace(ticket, std::move(task)).first;
  if (added == tasks_.begin()) changed_.notify_one();
  return ticket;
}

void TaskLoop::Cancel(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  tasks_.erase(ticket);
}

void TaskLoop::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (!tasks_.empty() && tasks_.begin()->first.first <= std::chrono::steady_clock::now()) {
      std::function<void()> task = std::move(tasks_.extract(tasks_.begin()).mapped());
      lock.unlock();
      std::exchange(task, nullptr)();  // What it captured is released outside the lock too.
      lock.lock();
    } else if (stopping_) {
      return;
    } else if (tasks_.empty()) {
      changed_.wait(lock);
    } else {
      const auto due = tasks_.begin()->first.first;
      changed_.wait_until(lock, due);
    }
  }
}

}  // namespace nibble
