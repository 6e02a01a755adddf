#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "engine/backend/cpu/host_limits.h"
#include "engine/backend/cpu/sizing.h"
#include "engine/base/error.h"
#include "tests/support/decoder.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

TEST(HostLimits, FollowTheTightestVersion2Group) {
  const TemporaryFolder root;
  const int all_threads = cpu::UsableThreads(root.path());
  root.Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:     100 kB\n");
  root.Write("proc/self/cgroup", "0::/pod/app\n");
  root.Write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  root.Write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  EXPECT_EQ(cpu::UsableThreads(root.path()), all_threads);
  EXPECT_EQ(cpu::AvailableMemoryBytes(root.path()), 102400);

  root.Write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  root.Write("sys/fs/cgroup/pod/memory.max", "50000\n");
  root.Write("sys/fs/cgroup/pod/memory.stat", "file 30000\nanon 8000\nanon_thp 0\n");
  EXPECT_EQ(cpu::UsableThreads(root.path()), 1);
  EXPECT_EQ(cpu::AvailableMemoryBytes(root.path()), 42000);
}

// A container sees the host's name for its group, but the group's files at the top.
TEST(HostLimits, FollowAVersion1Container) {
  const TemporaryFolder root;
  const int all_threads = cpu::UsableThreads(root.path());
  root.Write("proc/self/cgroup", "5:cpuset:/box\n4:memory:/box\n3:cpu,cpuacct:/box\n0::/\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu::UsableThreads(root.path()), all_threads);

  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "70000\n");
  root.Write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 5000\n");
  EXPECT_EQ(cpu::UsableThreads(root.path()), 1);
  EXPECT_EQ(cpu::AvailableMemoryBytes(root.path()), 65000);
}

TEST(HostLimits, FindControllersThatAreListedInAnotherOrder) {
  const TemporaryFolder root;
  root.Write("proc/self/cgroup", "3:cpuacct,cpu:/\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  std::filesystem::create_directory_symlink("cpu,cpuacct", root.path() / "sys/fs/cgroup/cpu");
  EXPECT_EQ(cpu::UsableThreads(root.path()), 1);
}

TEST(HostLimits, FollowTheAffinityMask) {
  const TemporaryFolder root;
  std::thread([&root] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(cpu::UsableThreads(root.path()), 1);
  }).join();
}

TEST(CpuKernels, AreChosenByName) {
  const std::vector<const cpu::KernelTable*> tables = cpu::SupportedKernels();
  EXPECT_EQ(&cpu::ChooseKernels({}), tables.front());
  EXPECT_EQ(&cpu::ChooseKernels({.cpu_kernels = "auto"}), tables.front());
  EXPECT_EQ(&cpu::ChooseKernels({.portable_kernels = true}), tables.back());
  EXPECT_EQ(&cpu::ChooseKernels({.cpu_kernels = "Portable"}), tables.back());
  for (const cpu::KernelTable* table : tables) {
    EXPECT_EQ(&cpu::ChooseKernels({.cpu_kernels = table->name}), table);
  }
  EXPECT_THROW(cpu::ChooseKernels({.cpu_kernels = "mmx"}), Error);
}

BackendInfo LimitsWithin(int64_t available_bytes, const BackendOptions& options) {
  return cpu::ChooseLimits(RandomDecoder({2, 32, 32, 50, {2, 2, 64}}), options,
                           {2, available_bytes});
}

TEST(CpuSizing, BoundsTheCacheOnALargeMachine) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_EQ(LimitsWithin(kHuge, {.max_context = 100, .max_sequences = 3}).num_pages, 3 * 7);
  EXPECT_LE(LimitsWithin(kHuge, {.max_context = 1 << 20}).kv_cache_bytes, int64_t{4} << 30);
  EXPECT_EQ(LimitsWithin(kHuge, {.max_context = 1 << 24}).max_context, 1 << 24);
}

TEST(CpuSizing, ShortensTheContextToWhatFits) {
  const BackendInfo info = LimitsWithin(8 << 20, {.max_context = 100000});
  EXPECT_LT(info.weight_bytes + info.kv_cache_bytes, 8 << 20);
  EXPECT_EQ(info.max_context, info.num_pages * info.page_size);
  EXPECT_EQ(LimitsWithin(8 << 20, {.max_context = 1000, .kv_cache_tokens = 40}).max_context, 48);
}

TEST(CpuSizing, RefusesWhatCannotFit) {
  EXPECT_THROW(LimitsWithin(1000, {.max_context = 16}), Error);
  EXPECT_THROW(LimitsWithin(8 << 20, {.max_context = 16, .kv_cache_tokens = INT64_MAX}), Error);
}

TEST(CpuSizing, TakesTrainingMemoryFromTheCache) {
  const BackendInfo plain = LimitsWithin(64 << 20, {.max_context = 1 << 20});
  EXPECT_EQ(plain.training_bytes, 0);
  for (const int64_t asked : {0, 32 << 20}) {
    const BackendInfo info =
        LimitsWithin(64 << 20, {.max_context = 1 << 20, .training_bytes = asked});
    EXPECT_GE(info.training_bytes, std::max<int64_t>(asked, 8 << 20));
    EXPECT_LT(info.kv_cache_bytes, plain.kv_cache_bytes);
    EXPECT_LT(info.kv_cache_bytes + info.training_bytes, 64 << 20);
    EXPECT_GT(info.training_slice_seconds, 0);
  }
  EXPECT_THROW(LimitsWithin(64 << 20, {.max_context = 16, .training_bytes = 64 << 20}), Error);
}

TEST(CpuSizing, LeavesTrainingWhatACacheOfAGivenSizeDoesNotNeed) {
  const int64_t tokens = LimitsWithin(64 << 20, {.max_context = 1 << 20}).max_context * 3 / 2;
  const BackendInfo info =
      LimitsWithin(64 << 20, {.max_context = 16, .kv_cache_tokens = tokens, .training_bytes = 0});
  EXPECT_GT(info.training_bytes, 0);
  EXPECT_LT(info.kv_cache_bytes + info.training_bytes, 64 << 20);
}

TEST(CpuSizing, GivesASlowMachineShorterSteps) {
  const Program program = RandomDecoder({1, 32, 32, 50, {1, 1, 32}});
  const auto limits_at = [&](double speed) {
    return cpu::ChooseLimits(program, {.max_context = 16}, {2, 8 << 20, "", {.plain = speed}});
  };
  constexpr double kWeights = 7 * 32 * 32;
  const BackendInfo slow = limits_at(50 * kWeights);
  EXPECT_DOUBLE_EQ(slow.cost.seconds_per_token, 0.01);
  EXPECT_GT(slow.cost.seconds_per_step, 0);
  EXPECT_EQ(slow.max_step_tokens, 128);
  EXPECT_EQ(limits_at(1e10).max_step_tokens, 512);
}

TEST(CpuSizing, KeepsItsLimitsConsistent) {
  const BackendInfo info =
      LimitsWithin(8 << 20, {.max_context = 16, .max_sequences = 100, .max_step_tokens = 8});
  EXPECT_EQ(info.max_step_tokens, 8);
  EXPECT_EQ(info.max_sequences, 8);
  EXPECT_EQ(info.max_logit_rows, 8);
}

TEST(CpuSizing, OnlyAGivenCacheOfModestSizeStartsResident) {
  const auto starts_resident = [](int64_t tokens, int64_t cache_gib, int64_t available_gib) {
    BackendInfo info;
    info.kv_cache_bytes = cache_gib << 30;
    return cpu::CacheStartsResident({.kv_cache_tokens = tokens}, info, available_gib << 30);
  };
  EXPECT_TRUE(starts_resident(4096, 4, 7));
  EXPECT_FALSE(starts_resident(0, 4, 7));
  EXPECT_FALSE(starts_resident(4096, 4, 6));
  EXPECT_FALSE(starts_resident(4096, 5, 100));
}

}  // namespace
}  // namespace nibble::test
