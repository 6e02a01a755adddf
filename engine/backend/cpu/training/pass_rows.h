// The rows that a training pass has to compute.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/backend/trainer.h"
#include "kernels/cpu/dense_attention.h"

namespace nibble::cpu {

struct PassRows {
  // One a row.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<SequenceRuns> sequences;  // Those that have rows of their own.
  // One a label that is not ignored. A row may have several.
  std::vector<int32_t> labels;
  std::vector<int32_t> label_rows;
};

// Under causal attention, what follows a sequence's last label changes no loss and is left out. And
// sequences that start alike, as with one system prompt, share those rows: their values are the
// same, and their gradients add up.
PassRows ArrangeRows(const TrainingPass& pass, bool causal);

}  // namespace nibble::cpu
