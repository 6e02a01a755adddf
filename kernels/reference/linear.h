// Scalar oracles for the kernels that read weights. They share no code with the tuned kernels.
#pragma once

#include <span>
#include <vector>

#include "kernels/dequantize.h"
#include "kernels/weights.h"

namespace nibble::reference {

void DequantizeInt4(const DequantizeInt4Params& params);

// The weights of one output, or one token's embedding.
std::vector<float> WeightRow(const WeightSource& weights, int row);

// `in` is [tokens][cols] and the result [tokens][rows]. `bias` may be empty.
std::vector<float> Linear(const WeightSource& weights, std::span<const float> in,
                          std::span<const float> bias = {});

}  // namespace nibble::reference
