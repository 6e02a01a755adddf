// Multi-threaded matrix products straight from packed weights.
#pragma once

#include <span>

#include "kernels/cpu/context.h"

namespace nibble::cpu {

// weights * in + bias
struct Affine {
  const PackedMatrix* weights = nullptr;
  const float* bias = nullptr;  // Optional.
};

// out = affine(in), times activation(gate(in)) if the gate has weights.
struct Projection {
  Affine affine;
  float* out = nullptr;  // [tokens][rows], dense, apart from the input and the other outputs.
  bool adds_to_out = false;
  Affine gate;
  Activation activation = Activation::kSilu;
};

// Runs projections of one input in a single parallel pass. Their formats may differ.
void Linear(const Context& context, std::span<const Projection> projections, const Activations& in);

// See kernels/dequantize.h.
void DequantizeInt4(const Context& context, const DequantizeInt4Params& params);

}  // namespace nibble::cpu
