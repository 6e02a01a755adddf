// Chooses the CPU back end's limits from the model, the options and the machine.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/backend/backend.h"
#include "kernels/cpu/core_speed.h"

namespace nibble::cpu {

// The KV cache as [page][layer] for each cache group. Resident memory can then grow with the pages
// that have been used, and not by a huge page for every layer at once.
struct CacheLayout {
  explicit CacheLayout(const Program& program);

  // In fp16 elements.
  std::vector<size_t> page_strides;   // By cache group.
  std::vector<size_t> layer_offsets;  // By attention operation: where its part of a page starts.
};

// Throws when the options name an instruction set that this CPU lacks.
const KernelTable& ChooseKernels(const BackendOptions& options);

struct Machine {
  int num_threads = 1;
  int64_t available_bytes = 0;  // Before the weights are loaded.
  const char* instruction_set = "";
  CoreSpeed speed;
};

// Throws when the model, or the cache that the options ask for, does not fit in memory.
BackendInfo ChooseLimits(const Program& program, const BackendOptions& options,
                         const Machine& machine);

// A capacity that was asked for is meant to be used, so its page faults are taken before the first
// step, unless that would make the start long or leave little of the memory that is still
// available.
bool CacheStartsResident(const BackendOptions& options, const BackendInfo& info,
                         int64_t available_bytes);

}  // namespace nibble::cpu
