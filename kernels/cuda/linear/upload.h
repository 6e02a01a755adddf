// Brings weight matrices from the host into their packed layout on the device.
#pragma once

#include <span>

#include "kernels/cuda/linear/packed_matrix.h"

namespace nibble::cuda {

struct WeightUpload {
  const WeightSource* source = nullptr;
  PackedMatrix matrix;  // Its memory is allocated.
};

// Returns when all have arrived. Each thread decodes a few megabytes at a time into pinned memory,
// so the host never holds a whole matrix.
void UploadWeights(std::span<const WeightUpload> uploads, int num_threads);

}  // namespace nibble::cuda
