// What one forward pass runs: a plain value that the scheduler makes and a back end reads.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/attention.h"
#include "kernels/sampling.h"

namespace nibble {

// Stands in StepPlan::tokens for the token that row `row` of the previous step's Sample chose,
// which the host may not have seen yet. If that row gave kNoToken, token 0 is used.
constexpr int32_t PendingToken(int32_t row) { return -1 - row; }
constexpr int32_t PendingRow(int32_t token) { return -1 - token; }

constexpr int32_t kNoAdapter = -1;

struct StepPlan {
  std::vector<int32_t> tokens;  // One a row: the chunks' tokens, end to end.
  // In row order, with the chunks of one row first.
  std::vector<AttentionChunk> chunks;
  // By cache group: the chunks' page tables, end to end. Each has ceil(num_keys / page_size)
  // entries, so a chunk's first_table_entry serves for every group.
  std::vector<std::vector<int32_t>> page_tables;
  std::vector<int32_t> logit_rows;  // Ascending: the rows whose logits are wanted.
  // By chunk: its adapter's slot, or kNoAdapter. Empty when no chunk has one.
  std::vector<int32_t> adapters;
};

// How to sample from a step's logits: one row for each of StepPlan::logit_rows.
struct SamplePlan {
  std::vector<SampleRow> rows;
  std::vector<LogitAdjustment> adjustments;
  std::vector<uint32_t> masks;  // End to end.
};

}  // namespace nibble
