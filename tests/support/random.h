// Seeded random data that is the same with every compiler and standard library.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/dtype.h"

namespace nibble::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits();
  int Int(int begin, int end);  // In [begin, end).
  float Uniform();              // In [0, 1).
  float Normal();               // Bell-shaped, with mean 0 and variance 1.

  // Bell-shaped values that `type` holds exactly.
  std::vector<float> Normals(size_t count, float spread = 1, DType type = DType::kF32);
  std::vector<uint8_t> Bytes(size_t count);
  // 0 to count - 1, shuffled.
  std::vector<int32_t> Permutation(int count);

 private:
  uint64_t state_;
};

// The nearest value that `type` holds.
float RoundTo(DType type, float value);

}  // namespace nibble::test
