// The scalar oracle of kernels/sampling.h. `adjustments` and `masks` are always the whole step's.
#pragma once

#include <span>
#include <vector>

#include "kernels/sampling.h"

namespace nibble::reference {

// Step 1.
std::vector<double> LogProbabilities(std::span<const float> logits);

// Steps 2 and 3: each token's chance of being chosen. Empty when the row gives kNoToken.
std::vector<double> TokenChances(std::span<const float> logits, const SampleRow& row,
                                 std::span<const LogitAdjustment> adjustments,
                                 std::span<const uint32_t> masks = {});

SampleResult Sample(std::span<const float> logits, const SampleRow& row,
                    std::span<const LogitAdjustment> adjustments,
                    std::span<const uint32_t> masks = {});

}  // namespace nibble::reference
