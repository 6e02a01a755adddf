// A seeded weight matrix of any format, held in memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/weights.h"

namespace nibble::test {

// Levels and zero points cover their whole range. Weights are about 1 / sqrt(cols) in size, so
// outputs are about as large as inputs.
class RandomWeights : public WeightSource {
 public:
  RandomWeights(int rows, int cols, WeightFormat format, uint64_t seed);

  void ReadRows(int begin, int end, const WeightRows& out) const override;

 private:
  std::vector<uint8_t> values_;
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
};

// Such as "int4_g32_zeros_f16"; fit to name a test.
std::string FormatName(const WeightFormat& format);

}  // namespace nibble::test
