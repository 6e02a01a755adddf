// What this process may use of the machine, which in a container is less than the machine has.
#pragma once

#include <cstdint>
#include <filesystem>

namespace nibble::cpu {

// `root` is where /proc and /sys are found. Both versions of control groups are read.

// The smaller of the affinity mask and the CPU quota, rounded down but at least 1.
int UsableThreads(const std::filesystem::path& root = "/");

// The smaller of the system's available memory and what the memory limit leaves.
int64_t AvailableMemoryBytes(const std::filesystem::path& root = "/");

}  // namespace nibble::cpu
