// Scalar oracles for the optimizers of kernels/training.h, and for the types that QPOLA stores.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/training.h"

namespace nibble::reference {

// The elements of a tensor that is stored as `type`.
std::vector<float> DecodeParameters(ParameterType type, std::span<const uint8_t> bytes);

// Stores finite values as QPOLA does.
std::vector<uint8_t> EncodeParameters(ParameterType type, std::span<const float> values);

// One tensor after a step, before it is stored as `type`.
std::vector<float> Qpola(const OptimizerStep& step, ParameterType type,
                         std::span<const float> gradients, std::span<const float> values);

struct AdamWState {
  std::vector<float> values;
  std::vector<float> first_moments;
  std::vector<float> second_moments;
};

AdamWState AdamW(const OptimizerStep& step, std::span<const float> gradients, AdamWState state);

}  // namespace nibble::reference
