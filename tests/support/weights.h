// A seeded weight matrix of any format, held in memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/weights.h"
#include "tests/support/random.h"

namespace nibble::test {

// Levels and zero points cover their whole range. Weights are about 1 / sqrt(cols) in size, so
// outputs are about as large as inputs.
class RandomWeights : public WeightSource {
 public:
  RandomWeights(int rows, int cols, WeightFormat format, uint64_t seed);

  // Makes the columns multiply the inputs in a random order.
  void ShuffleInputs(uint64_t seed);

  std::span<const int32_t> input_order() const override { return input_order_; }
  void ReadRows(int begin, int end, const WeightRows& out) const override;

 private:
  void FactorScales(Random& random);

  std::vector<uint8_t> values_;
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
  std::vector<float> offsets_;
  std::vector<SuperGroup> super_groups_;
  std::vector<int32_t> input_order_;
};

// Those of GGUF's Q4_1, Q5_0, Q5_1, Q4_K, Q5_K and Q6_K.
inline constexpr WeightFormat kGgufFormats[] = {
    {.bits = 4, .group_size = 32, .has_offsets = true},
    {.bits = 5, .group_size = 32},
    {.bits = 5, .group_size = 32, .has_offsets = true},
    {.bits = 4, .group_size = 32, .has_offsets = true, .two_level = true},
    {.bits = 5, .group_size = 32, .has_offsets = true, .two_level = true},
    {.bits = 6, .group_size = 16, .two_level = true},
};

// Such as "int4_g32_zeros_f16"; fit to name a test.
std::string FormatName(const WeightFormat& format);

}  // namespace nibble::test
