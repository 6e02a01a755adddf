// The operations between a decoder's products, forward and backward, on plain rows. Widths are
// multiples of 8.
#pragma once

#include <cstdint>

#include "kernels/activation.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/training/matrix.h"

namespace nibble::cuda {

// An RMS norm over each of a row's runs of `width` columns. Its input is `in` plus `residual`,
// either of which may be absent. A residual is dense, and has one run.
struct DenseNorm {
  int num_rows = 0;
  int num_runs = 1;
  int width = 0;
  const float* gain = nullptr;
  float epsilon = 0;
  Matrix in;
  const float* residual = nullptr;
};

// Also keeps the input in `sum`, unless that is null.
void NormForward(const Queue& queue, const DenseNorm& norm, const Matrix& out, float* sum);

// Turns the output's gradient into the input's; `result` may be `gradient`. If there is a `total`,
// the input's gradient is added to it, and `result` gets that sum.
void NormBackward(const Queue& queue, const DenseNorm& norm, const Matrix& gradient,
                  const Matrix& result, float* total);

// In place, columns i and i + num_pairs of each head turn by turns[row][i]: a cosine and a sine, of
// which a row has head_dim / 2. Turning back is what the gradient takes.
struct DenseRotation {
  int num_rows = 0;
  int num_heads = 0;
  int head_dim = 0;
  int num_pairs = 0;
  const float2* turns = nullptr;
  Matrix heads;
  bool back = false;
};
void Rotate(const Queue& queue, const DenseRotation& rotation);

// activation(gate) * up, where a row of `in` is the gate and then up.
struct DenseGate {
  int num_rows = 0;
  int width = 0;
  Activation activation = Activation::kSilu;
  Matrix in;
};
void GateForward(const Queue& queue, const DenseGate& gate, const Matrix& out);
void GateBackward(const Queue& queue, const DenseGate& gate, const Matrix& gradient,
                  const Matrix& result);

// rows[i] += bias
void AddBias(const Queue& queue, int num_rows, int width, const float* bias, const Matrix& rows);

// to[to_rows[i]] = from[from_rows[i]]. A list that is null counts from 0.
struct RowCopy {
  int num_rows = 0;
  int width = 0;
  Matrix from;
  const int32_t* from_rows = nullptr;
  Matrix to;
  const int32_t* to_rows = nullptr;
};
void CopyRows(const Queue& queue, const RowCopy& copy);

}  // namespace nibble::cuda
