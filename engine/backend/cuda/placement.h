// Where a program's weights lie once they are packed, and some of them joined and reordered.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kernels/cuda/linear/packed_matrix.h"

namespace nibble::cuda {

struct Placement {
  const PackedMatrix* matrix = nullptr;  // Several sources may share it.
  std::vector<int32_t> rows;             // For each of the source's rows, the matrix's.
};

// For the weights of every operation. The keys mean something only while the program lives.
using Placements = std::map<const WeightSource*, Placement>;

}  // namespace nibble::cuda
