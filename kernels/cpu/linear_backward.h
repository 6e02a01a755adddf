// The gradient of a linear layer's input, straight from the packed weights that run it forward.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/context.h"

namespace nibble::cpu {

// The most tokens of one call. Their sums for a block of columns fit in the first-level cache.
constexpr int kMaxBackwardTokens = 192;

// in_gradients += out_gradients * weights
struct LinearBackwardParams {
  const PackedMatrix* weights = nullptr;
  std::span<const int32_t> input_order;  // See WeightSource.
  int num_tokens = 0;
  const float* out_gradients = nullptr;  // [tokens][rows], dense.
  float* in_gradients = nullptr;         // [tokens][cols], dense.
};

void LinearBackward(const Context& context, const LinearBackwardParams& params);

}  // namespace nibble::cpu
