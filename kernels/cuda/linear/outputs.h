// What can become of a linear layer's sums. Each output stands for the operations that follow the
// layer in a decoder, so that none of them needs a kernel of its own.
#pragma once

#include <cstdint>

#include "kernels/activation.h"
#include "kernels/cuda/activations.h"
#include "kernels/cuda/attention/kv_cache.h"
#include "kernels/cuda/runtime.h"

namespace nibble::cuda {

// A row's sum of squares, in fixed point, so that blocks may add to it in any order and still give
// one result. 2^-20 resolves the smallest embeddings and leaves room for elements of 4 million.
using SquareSum = unsigned long long;
constexpr float kSquareSumUnit = 0x1p-20F;

// An RMS norm needs the whole row, which no block has. So it is split: the writer stores row * gain
// and adds up the squares, and the linear layer that reads it divides its sums by the root.
struct NormInput {
  const float* gain = nullptr;
  Activations scaled;                // Receives row * gain.
  SquareSum* square_sums = nullptr;  // One a row; zero beforehand.
};

// out[row][i] = sum[i]
struct FloatOutput {
  float* data = nullptr;
  int row_stride = 0;  // A multiple of 8. Columns up to the next multiple of 8 are written.
};

// residual[row][i] += sum[i], and the result starts the next norm.
struct ResidualOutput {
  float* residual = nullptr;
  NormInput norm;
};

// out[row][i] = activation(sum[2i]) * sum[2i + 1]
struct GatedOutput {
  Activations out;
  Activation activation = Activation::kSilu;
};

// The sums are query heads, key heads and value heads. In the first two kinds, sums 2i and 2i + 1
// of a head turn together by angle i. Keys and values go into the cache.
struct AttentionInput {
  void* queries = nullptr;  // [rows][num_heads][head_dim]
  int num_heads = 0;
  KvCache cache;
  const int32_t* slots = nullptr;  // For each row, page * kPageSize + offset; negative: none.
  const float2* turns = nullptr;   // [rows][head_dim / 2]: cosine and sine.
  int first_head = 0;              // Of all three kinds: where the sums begin.
};

struct LinearOutput {
  enum class Kind { kFloat, kResidual, kGated, kAttention };

  // NOLINTBEGIN(google-explicit-constructor): any one of the outputs is a LinearOutput.
  LinearOutput(const FloatOutput& out = {}) : kind(Kind::kFloat), floats(out) {}
  LinearOutput(const ResidualOutput& out) : kind(Kind::kResidual), residual(out) {}
  LinearOutput(const GatedOutput& out) : kind(Kind::kGated), gated(out) {}
  LinearOutput(const AttentionInput& out) : kind(Kind::kAttention), attention(out) {}
  // NOLINTEND(google-explicit-constructor)

  Kind kind;
  union {
    FloatOutput floats;
    ResidualOutput residual;
    GatedOutput gated;
    AttentionInput attention;
  };
};

}  // namespace nibble::cuda
