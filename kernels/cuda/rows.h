// The kernels that work row by row, around the linear layers.
#pragma once

#include "kernels/cuda/linear/outputs.h"
#include "kernels/cuda/linear/packed_matrix.h"

namespace nibble::cuda {

// residual[row] = scale * table[token], which starts the first norm. The table's columns are a
// multiple of 8. It also clears the rows' sums of squares for the norms that follow.
struct EmbedParams {
  PackedMatrix table;
  int num_rows = 0;
  const int32_t* tokens = nullptr;  // A negative token t stands for max(sampled[-1 - t], 0).
  const int32_t* sampled = nullptr;
  ResidualOutput out;
  int num_norms = 1;  // Norm i's sums start at out.norm.square_sums + i * norm_stride.
  int norm_stride = 0;
  float scale = 1;
};
void Embed(const Queue& queue, const EmbedParams& params);

// turns[row][i] = amplitude times the cosine and sine of positions[row] * frequencies[i]. Each row
// ends in `num_still` turns that change nothing.
struct TurnParams {
  const int32_t* positions = nullptr;
  int num_rows = 0;
  const float* frequencies = nullptr;
  int num_frequencies = 0;
  float2* turns = nullptr;
  float amplitude = 1;
  int num_still = 0;
};
void ComputeTurns(const Queue& queue, const TurnParams& params);

// Does what an AttentionInput does, after an RMS norm over each query head and each key head.
struct HeadNormParams {
  const float* sums = nullptr;  // [rows][heads of all three kinds][head_dim]
  int num_rows = 0;
  const float* query_gain = nullptr;
  const float* key_gain = nullptr;
  float epsilon = 0;
  DType type = DType::kBF16;
  AttentionInput out;
};
void NormalizeHeads(const Queue& queue, const HeadNormParams& params);

// Does what a ResidualOutput does, after an RMS norm over each row of sums.
struct AddNormalizedParams {
  const float* sums = nullptr;  // [rows][out.norm.scaled.cols]
  int num_rows = 0;
  const float* gain = nullptr;
  float epsilon = 0;
  DType type = DType::kBF16;
  ResidualOutput out;
};
void AddNormalized(const Queue& queue, const AddNormalizedParams& params);

// Does what a GatedOutput does, where one linear layer could not make both halves.
struct GateParams {
  const float* sums = nullptr;  // [rows][gate, then up][out.out.cols]
  int num_rows = 0;
  DType type = DType::kBF16;
  GatedOutput out;
};
void Gate(const Queue& queue, const GateParams& params);

// out[row][i] = in[row][order[i]]
struct ReorderParams {
  Activations in;
  int num_rows = 0;
  const int32_t* order = nullptr;
  Activations out;
};
void ReorderColumns(const Queue& queue, const ReorderParams& params);

// In place, row i becomes what row rows[i] was, in both buffers. `rows` is ascending.
struct KeepRowsParams {
  const int32_t* rows = nullptr;
  int num_rows = 0;
  Activations activations;
  float* residual = nullptr;
  int residual_cols = 0;  // A multiple of 4.
};
void KeepRows(const Queue& queue, const KeepRowsParams& params);

}  // namespace nibble::cuda
