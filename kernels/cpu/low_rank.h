// The products of LoRA, which adds scale * B * (A * in) to a linear layer's output. B is stored
// transposed, so that vectors run along the long side of both matrices whatever the rank.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/context.h"

namespace nibble::cpu {

// A and B, or their gradients.
struct LowRankFactors {
  int rank = 0;
  int rows = 0;  // Outputs.
  int cols = 0;  // Inputs.
  float scale = 1;
  float* down = nullptr;  // A: [rank][cols], dense.
  float* up = nullptr;    // B: [rank][rows].
  size_t up_stride = 0;
};

// An adapter's part in consecutive tokens of a linear layer.
struct LowRankTerm {
  LowRankFactors factors;
  int first_token = 0;
  int num_tokens = 0;
  float* hidden = nullptr;  // [num_tokens][rank]: scale * A * in.
};

// Fills each term's `hidden`. `in` starts at token 0. Linear() does the rest.
void ProjectDown(const Context& context, std::span<const LowRankTerm> terms, const float* in);

// Arrays are dense, and start at the term's first token.
struct LowRankGradients {
  const float* out = nullptr;
  float* hidden = nullptr;  // Scratch space, of the size of the term's.
  LowRankFactors factors;   // Added to.
  float* in = nullptr;      // Added to; optional.
};

void LowRankBackward(const Context& context, const LowRankTerm& term, const float* in,
                     const LowRankGradients& gradients);

}  // namespace nibble::cpu
