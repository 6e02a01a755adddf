// Checks of a kernel's output against its oracle, for EXPECT_TRUE. A failure names the element.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <span>

#include "kernels/sampling.h"

namespace nibble::test {

// Every difference is at most tolerance * max(1, largest |want|). A NaN fails.
testing::AssertionResult AllClose(std::span<const float> got, std::span<const float> want,
                                  double tolerance);

testing::AssertionResult SameBits(std::span<const float> got, std::span<const float> want);

// For fp16 values, of which any two NaNs count as the same.
testing::AssertionResult SameF16(std::span<const uint16_t> got, std::span<const uint16_t> want);

// The row's uniform lies in the chosen token's interval, within rounding of the sums and of the
// filters' thresholds, and the log-probabilities are the oracle's. `adjustments` is the step's.
testing::AssertionResult IsAcceptableSample(const SampleResult& got, std::span<const float> logits,
                                            const SampleRow& row,
                                            std::span<const LogitAdjustment> adjustments = {});

}  // namespace nibble::test
