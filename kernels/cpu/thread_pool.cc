#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble::cpu {
namespace {

// Longer than the gaps within a step and between two steps; waking a thread costs about a tenth.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerClockReading = 128;
// A claim takes a third of what is left of a part, which leaves others enough to even things out.
constexpr int kClaimsPerPart = 3;
// Of the expected stream: more than a core reads in a usual wait, and what its second cache holds.
constexpr size_t kExpectedBytes = size_t{256} << 10;
// Loads that overlap in memory, between two looks at whether the wait is over.
constexpr size_t kBytesPerCheck = 8 * size_t{kCacheLine};

void Relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most cores run `yield` as no instruction at all.
#endif
}

int PartBegin(int count, int thread, int num_threads) {
  return static_cast<int>(int64_t{count} * thread / num_threads);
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

ThreadPool::ThreadPool(int num_threads) : num_threads_(num_threads), parts_(num_threads) {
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
  min_claim_.store(min_claim, std::memory_order_relaxed);
  max_claim_.store(max_claim, std::memory_order_relaxed);
  num_unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < num_threads_; ++thread) {
    parts_[thread].unclaimed.store(
        {PartBegin(count, thread, num_threads_), PartBegin(count, thread + 1, num_threads_)},
        std::memory_order_release);
  }
  ++num_loops_;
  started_.Notify();

  Work(0);
  const auto has_finished = [this] { return num_unfinished_ == 0; };
  ReadAhead(0, has_finished);
  finished_.Await(/*yield=*/false, has_finished);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::Work(int thread) {
  Drain(parts_[thread], /*is_own=*/true, thread);
  for (int i = 1; i < num_threads_; ++i) {
    Drain(parts_[(thread + i) % num_threads_], /*is_own=*/false, thread);
  }
}

void ThreadPool::Drain(Part& part, bool is_own, int thread) {
  int num_done = 0;
  for (Range left = part.unclaimed; left.begin < left.end;) {
    const int num_left = left.end - left.begin;
    const int share = std::min<int>(num_left / kClaimsPerPart, max_claim_);
    const int size = std::min(std::max<int>(share, min_claim_), num_left);
    const int cut = is_own ? left.begin + size : left.end - size;
    const Range front = {left.begin, cut};
    const Range back = {cut, left.end};
    if (!part.unclaimed.compare_exchange_weak(left, is_own ? back : front)) continue;
    const Range claim = is_own ? front : back;
    try {
      invoker_(body_, claim.begin, claim.end, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    num_done += size;
    left = part.unclaimed;
  }
  if (num_done > 0 && num_unfinished_.fetch_sub(num_done) == num_done) finished_.Notify();
}

void ThreadPool::ForgetStreams() {
  expected_ = nullptr;
  for (const Part& part : parts_) {
    while (part.is_reading_ahead) std::this_thread::yield();
  }
}

// Loads, unlike prefetch instructions, leave the processor's own prefetchers running ahead.
template <typename Condition>
void ThreadPool::ReadAhead(int thread, Condition should_stop) {
  std::atomic<bool>& is_reading = parts_[thread].is_reading_ahead;
  is_reading = true;
  if (const Stream* stream = expected_) {
    const volatile uint8_t* bytes = stream->readable.data();
    size_t at = PartBegin(stream->count, thread, num_threads_) * stream->stride;
    const size_t part_end = PartBegin(stream->count, thread + 1, num_threads_) * stream->stride;
    const size_t end = std::min({at + kExpectedBytes, part_end, stream->readable.size()});
    for (; at + kBytesPerCheck <= end && !should_stop(); at += kBytesPerCheck) {
      for (size_t i = 0; i < kBytesPerCheck; i += kCacheLine) static_cast<void>(bytes[at + i]);
    }
  }
  is_reading.store(false, std::memory_order_release);
}

void ThreadPool::Serve(int thread) {
  while (!stopping_) {
    const uint32_t loops_seen = num_loops_;
    Work(thread);
    const auto has_news = [&] { return num_loops_ != loops_seen || stopping_; };
    ReadAhead(thread, has_news);
    // If another process wants this core, the time to give it up is now, with no claim in hand.
    started_.Await(/*yield=*/true, has_news);
  }
}

}  // namespace nibble::cpu
