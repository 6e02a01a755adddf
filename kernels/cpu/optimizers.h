// The optimizers' steps, in place and shared among threads. kernels/training.h says what they
// compute.
#pragma once

#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/training.h"

namespace nibble::cpu {

// Steps one tensor.
void Qpola(const Context& context, const OptimizerStep& step, ParameterType type, int64_t count,
           const void* gradients, void* values);

inline void Qpola(const Context& context, const OptimizerStep& step, int64_t count,
                  const float* gradients, float* values) {
  Qpola(context, step, ParameterType::kF32, count, gradients, values);
}

// Elements are independent, so one call may cover many tensors.
void AdamW(const Context& context, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values, float* first_moments, float* second_moments);

}  // namespace nibble::cpu
