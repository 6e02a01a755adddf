// The optimizers' steps, in place. kernels/training.h says what they compute.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime.h"
#include "kernels/training.h"

namespace nibble::cuda {

// Pointers need only the alignment of their elements, but are faster at multiples of 16 bytes.
void Qpola(const Queue& queue, const OptimizerStep& step, ParameterType type, int64_t count,
           const void* gradients, void* values);

inline void Qpola(const Queue& queue, const OptimizerStep& step, int64_t count,
                  const float* gradients, float* values) {
  Qpola(queue, step, ParameterType::kF32, count, gradients, values);
}

// Tensors that lie end to end in one array.
struct TensorTable {
  int num_tensors = 0;              // At most 65,535.
  int64_t max_count = 0;            // The elements of the largest.
  const int64_t* starts = nullptr;  // On the device: each one's first element, and then the end.
};

// Steps every tensor in one launch.
void Qpola(const Queue& queue, const OptimizerStep& step, const TensorTable& tensors,
           const float* gradients, float* values);

// Elements are independent, so one call may cover many tensors.
void AdamW(const Queue& queue, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values, float* first_moments, float* second_moments);

}  // namespace nibble::cuda
