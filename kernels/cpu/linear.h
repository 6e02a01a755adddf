// Multi-threaded matrix products straight from packed weights.
#pragma once

#include <span>

#include "kernels/cpu/context.h"
#include "kernels/cpu/low_rank.h"

namespace nibble::cpu {

// weights * in + bias + the term, if any, that covers the token
struct Affine {
  const PackedMatrix* weights = nullptr;
  const float* bias = nullptr;         // Optional.
  std::span<const LowRankTerm> terms;  // After ProjectDown.
};

// out = affine(in), times activation(gate(in)) if the gate has weights.
struct Projection {
  Affine affine;
  float* out = nullptr;  // [tokens][rows], dense, apart from the input and the other outputs.
  bool adds_to_out = false;
  Affine gate;
  Activation activation = Activation::kSilu;
};

// Runs projections of one input in a single parallel pass. Their formats may differ. Without
// in.blocks, quantized weights are expanded to meet in.values, which is slower and exact.
void Linear(const Context& context, std::span<const Projection> projections, const Activations& in);

// See kernels/dequantize.h.
void DequantizeInt4(const Context& context, const DequantizeInt4Params& params);

}  // namespace nibble::cpu
