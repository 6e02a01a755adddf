// Flash attention for training: whole sequences in plain rows of bf16, forward and backward.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/training/matrix.h"

namespace nibble::cuda {

// Sequences lie end to end, one row a token and its heads side by side. Masks and the sharing of KV
// heads are those of kernels/attention.h, with every position a query.
struct DenseAttention {
  AttentionShape shape;
  int num_rows = 0;
  int num_sequences = 0;  // At most 65,535. Some may be empty.
  int max_length = 0;
  const int32_t* starts = nullptr;  // Each sequence's first row, and then num_rows.
  Matrix queries;
  Matrix keys;
  Matrix values;
  Matrix out;
  // [head][row], which the forward pass leaves the backward: log2 of the sum of exp(score).
  float* log_sums = nullptr;
};

// Writes `out` and `log_sums`.
void AttendForward(const Queue& queue, const DenseAttention& attention);

struct AttentionGradients {
  Matrix out;  // Read. The others are overwritten.
  Matrix queries;
  Matrix keys;
  Matrix values;
  void* workspace = nullptr;  // It may hold anything.
};

size_t AttentionWorkspaceBytes(const AttentionShape& shape, int num_rows);

// Gives the same bits in every run.
void AttendBackward(const Queue& queue, const DenseAttention& attention,
                    const AttentionGradients& gradients);

}  // namespace nibble::cuda
