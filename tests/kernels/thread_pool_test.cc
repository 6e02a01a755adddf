#include "kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <latch>
#include <stdexcept>
#include <string>

#include "kernels/cpu/memory.h"
#include "tests/support/random.h"

namespace nibble::test {
namespace {

TEST(ThreadPool, RunsEveryIndexOnce) {
  Random random(1);
  for (const int num_threads : {1, 2, 5}) {
    cpu::ThreadPool pool(num_threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> visits(random.Int(0, 70));
      const int count = static_cast<int>(visits.size());
      pool.ForRanges(count, random.Int(1, 5), [&](int begin, int end) {
        for (int i = begin; i < end; ++i) ++visits[i];
      });
      pool.ForEach(count, [&](int i, int thread) { visits[i] += thread < num_threads ? 10 : 0; });
      ASSERT_EQ(visits, std::vector<int>(count, 11));
    }
  }
}

// Each task waits for the others, so the loop ends only if every sleeper is woken.
TEST(ThreadPool, WakesAllItsThreads) {
  cpu::ThreadPool pool(4);
  for (int loop = 0; loop < 10; ++loop) {
    std::this_thread::sleep_for(std::chrono::microseconds(100 * loop));
    std::latch together(4);
    std::atomic<int> threads = 0;
    pool.ForEach(4, [&](int /*index*/, int thread) {
      threads |= 1 << thread;
      together.arrive_and_wait();
    });
    EXPECT_EQ(threads, 0b1111);
  }
}

bool IsAsleep(pid_t thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  return status.find(") S ") != std::string::npos;
}

// A thread that spins, or yields in a loop, is never asleep.
TEST(ThreadPool, SleepsWhenThereIsNoWork) {
  cpu::ThreadPool pool(3);
  std::latch together(3);
  std::vector<pid_t> threads(3);
  pool.ForEach(3, [&](int /*index*/, int thread) {
    threads[thread] = gettid();
    together.arrive_and_wait();
  });
  std::erase(threads, gettid());
  ASSERT_EQ(threads.size(), 2U);
  for (const pid_t thread : threads) {
    for (int tries = 0; tries < 60000 && !IsAsleep(thread); ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_TRUE(IsAsleep(thread));
  }
}

TEST(ThreadPool, OthersTakeOverTheWorkOfAStalledThread) {
  cpu::ThreadPool pool(2);
  std::latch rest_done(99);
  pool.ForEach(100, [&](int index, int /*thread*/) {
    index == 0 ? rest_done.wait() : rest_done.count_down();
  });
  EXPECT_TRUE(rest_done.try_wait());
}

// Reading what is protected would end the process.
TEST(ThreadPool, ReadsAheadOnlyWhatIsReadableAndNotOnceItIsForgotten) {
  constexpr size_t kBytes = size_t{1} << 18;
  cpu::ThreadPool pool(3);
  const cpu::MappedArray<uint8_t> memory = cpu::MapArray<uint8_t>(4 * kBytes);
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    ASSERT_EQ(mprotect(memory.get(), kBytes, PROT_READ), 0);
    const size_t size = random.Int(0, kBytes);
    const cpu::ThreadPool::Stream stream = {{memory.get() + kBytes - size, size}, kBytes / 4, 9};
    pool.Expect(trial > 0 ? &stream : nullptr);
    std::atomic<int> sum = 0;
    pool.ForEach(10, [&](int index, int /*thread*/) { sum += index; });
    pool.ForgetStreams();
    ASSERT_EQ(mprotect(memory.get(), 4 * kBytes, PROT_NONE), 0);
    ASSERT_EQ(sum, 45);
  }
}

TEST(ThreadPool, PassesAnExceptionOnAndStaysUsable) {
  cpu::ThreadPool pool(3);
  EXPECT_THROW(pool.ForEach(50, [](int, int) { throw std::range_error("no"); }), std::range_error);
  std::atomic<int> sum = 0;
  pool.ForEach(10, [&](int index, int /*thread*/) { sum += index; });
  EXPECT_EQ(sum, 45);
}

}  // namespace
}  // namespace nibble::test
