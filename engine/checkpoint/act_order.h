// Act-order checkpoints make their groups of scattered inputs, and list each input's group. Back
// ends want the members of a group side by side.
#pragma once

#include <memory>

#include "engine/checkpoint/safetensors.h"
#include "kernels/weights.h"

namespace nibble {

// `weights` with the levels of each row sorted by group, and the input_order() that undoes it; or
// `weights` itself if they are in order. `group_index` is an I32 for each input. Throws
// Error(kBadModel) unless it fills every group exactly.
std::shared_ptr<const WeightSource> SortColumnsByGroup(std::shared_ptr<const WeightSource> weights,
                                                       const Tensor& group_index);

}  // namespace nibble
