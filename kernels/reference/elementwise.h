// Scalar oracles for norms, rotary embedding and gated activations.
#pragma once

#include <span>
#include <vector>

#include "kernels/activation.h"

namespace nibble::reference {

// Normalizes each run of gain.size() elements.
std::vector<float> RmsNorm(std::span<const float> in, std::span<const float> gain, float epsilon);

// `in` is one token's heads, each twice as long as `frequencies`. The angle is rounded to a float,
// as it is when models are trained.
std::vector<float> Rotary(std::span<const float> in, int position,
                          std::span<const float> frequencies);

std::vector<float> GatedActivation(Activation activation, std::span<const float> gate,
                                   std::span<const float> up);

}  // namespace nibble::reference
