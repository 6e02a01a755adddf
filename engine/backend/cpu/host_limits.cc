#include "engine/backend/cpu/host_limits.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace nibble::cpu {
namespace {

namespace fs = std::filesystem;

// Nothing when the file is absent or says "max".
std::optional<int64_t> FirstNumber(const fs::path& file) {
  int64_t number = 0;
  if (std::ifstream stream(file); stream >> number) return number;
  return std::nullopt;
}

std::optional<int64_t> NumberAfter(const fs::path& file, const std::string& key) {
  std::ifstream stream(file);
  int64_t number = 0;
  for (std::string word; stream >> word;) {
    if (word == key && stream >> number) return number;
  }
  return std::nullopt;
}

// The folders of this process's control group and its ancestors, any of which may set a limit.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;  // Empty in version 2.
  std::string group;
  while (getline(stream, id, ':') && getline(stream, controllers, ':') && getline(stream, group)) {
    const bool is_listed =
        (',' + controllers + ',').find(',' + controller + ',') != std::string::npos;
    if (!is_listed && !controllers.empty()) continue;
    // Some kernels list controllers in another order than their mount's name, to which each links.
    const fs::path mounts = root / "sys/fs/cgroup";
    std::error_code ignored;
    folders.push_back(mounts /
                      (fs::exists(mounts / controllers, ignored) ? controllers : controller));
    for (const fs::path& part : fs::path(group).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

std::optional<int64_t> QuotaInCores(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream stream(group / "cpu.max"); !(stream >> quota >> period)) {
    quota = FirstNumber(group / "cpu.cfs_quota_us").value_or(0);
    period = FirstNumber(group / "cpu.cfs_period_us").value_or(0);
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

// Cached files count against a limit too, but they give way, so only anonymous memory is taken off.
std::optional<int64_t> BytesBelowLimit(const fs::path& group) {
  if (const auto limit = FirstNumber(group / "memory.max")) {
    return *limit - NumberAfter(group / "memory.stat", "anon").value_or(0);
  }
  if (const auto limit = FirstNumber(group / "memory.limit_in_bytes")) {
    return *limit - NumberAfter(group / "memory.stat", "total_rss").value_or(0);
  }
  return std::nullopt;
}

}  // namespace

int UsableThreads(const fs::path& root) {
  cpu_set_t mask;
  int64_t threads = sched_getaffinity(0, sizeof(mask), &mask) == 0
                        ? CPU_COUNT(&mask)
                        : static_cast<int>(std::thread::hardware_concurrency());
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    threads = std::min(threads, QuotaInCores(group).value_or(threads));
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

int64_t AvailableMemoryBytes(const fs::path& root) {
  const std::optional<int64_t> kibibytes = NumberAfter(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& group : ControlGroups(root, "memory")) {
    bytes = std::min(bytes, BytesBelowLimit(group).value_or(bytes));
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace nibble::cpu
