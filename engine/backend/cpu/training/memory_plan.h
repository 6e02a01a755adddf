// Where a pass keeps its buffers and gradients, and which steps it has to run on the way back.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/backend/cpu/adapter_layout.h"
#include "engine/backend/cpu/training/tape.h"

namespace nibble::cpu {

// Places count floats of one row. An array starts at its place times the pass's rows, so a short
// pass touches little memory.
struct MemoryPlan {
  // If it `recomputes`, layers take turns at one area for what their way back reads.
  MemoryPlan(const Tape& tape, const AdapterLayout& adapter, bool recomputes);

  bool recomputes;
  int first_adapted = 0;  // The way back ends with this step.
  int max_rank = 0;
  // By layer: the steps from its start up to this one run again before its way back.
  std::vector<int> rerun_ends;

  std::vector<size_t> buffers;
  std::vector<size_t> hidden;     // By step: an adapted layer's LowRankTerm::hidden.
  std::vector<size_t> scratch;    // By value: for its buffers that are not needed again.
  std::vector<size_t> gradients;  // By value.
  std::vector<size_t> turns;      // By rotary table.
  size_t row_floats = 0;
};

}  // namespace nibble::cpu
