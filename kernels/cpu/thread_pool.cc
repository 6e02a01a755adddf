#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble::cpu {
namespace {

// Longer than the gaps within a step and between two steps; waking a thread costs about a tenth.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerClockReading = 128;

void Relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

template <typename Condition>
void ThreadPool::Signal::Await(bool yield, Condition condition) {
  if (condition()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kSpinsPerClockReading; ++i) {
      if (condition()) return;
      Relax();
    }
    if (yield) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++num_sleepers_;
  changed_.wait(lock, condition);
  --num_sleepers_;
}

void ThreadPool::Signal::Notify() {
  if (num_sleepers_ == 0) return;
  // Once the lock has been free, a thread that saw the old state is asleep and can be woken.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : num_threads_(num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] { Serve(thread); });
    }
  } catch (...) {
    Stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  started_.Notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(int count, int min_claim, int max_claim, const void* body, Invoker invoker) {
  if (count <= min_claim || workers_.empty()) {
    if (count > 0) invoker(body, 0, count, 0);
    return;
  }
  body_ = body;
  invoker_ = invoker;
  count_ = count;
  min_claim_.store(min_claim, std::memory_order_relaxed);
  max_claim_.store(max_claim, std::memory_order_relaxed);
  num_unfinished_.store(count, std::memory_order_relaxed);
  num_unclaimed_ = count;
  started_.Notify();

  Work(0);
  finished_.Await(/*yield=*/false, [this] { return num_unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::Work(int thread) {
  for (int left = num_unclaimed_; left > 0;) {
    const int share = std::min<int>(left / (2 * num_threads_), max_claim_);
    const int claim = std::min(std::max<int>(share, min_claim_), left);
    if (!num_unclaimed_.compare_exchange_weak(left, left - claim)) continue;
    try {
      invoker_(body_, count_ - left, count_ - left + claim, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    if ((num_unfinished_ -= claim) == 0) finished_.Notify();
    left = num_unclaimed_;
  }
}

void ThreadPool::Serve(int thread) {
  while (!stopping_) {
    Work(thread);
    // If another process wants this core, the time to give it up is now, with no claim in hand.
    started_.Await(/*yield=*/true, [this] { return num_unclaimed_ > 0 || stopping_; });
  }
}

}  // namespace nibble::cpu
