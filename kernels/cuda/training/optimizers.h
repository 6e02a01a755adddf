// The optimizers' steps, each over one tensor in place.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime.h"
#include "kernels/training.h"

namespace nibble::cuda {

// Pointers need only the alignment of their elements.
void Qpola(const Queue& queue, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values);

void AdamW(const Queue& queue, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values, float* first_moments, float* second_moments);

}  // namespace nibble::cuda
