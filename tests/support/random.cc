#include "tests/support/random.h"

#include <algorithm>
#include <cstring>
#include <numbers>
#include <numeric>
#include <utility>

namespace nibble::test {

// SplitMix64.
uint64_t Random::Bits() {
  uint64_t x = state_ += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

int Random::Int(int begin, int end) { return begin + static_cast<int>(Bits() % (end - begin)); }

float Random::Uniform() { return static_cast<float>(Bits() >> 40) * 0x1p-24F; }

// The sum of four uniform values, whose variance is 1/3.
float Random::Normal() {
  const uint64_t x = Bits();
  const auto sum = (x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48);
  return (static_cast<float>(sum) / 0xFFFF - 2) * std::numbers::sqrt3_v<float>;
}

std::vector<float> Random::Normals(size_t count, float spread, DType type) {
  std::vector<float> values(count);
  for (float& value : values) value = RoundTo(type, spread * Normal());
  return values;
}

std::vector<uint8_t> Random::Bytes(size_t count) {
  std::vector<uint8_t> bytes(count);
  for (size_t i = 0; i < count; i += sizeof(uint64_t)) {
    const uint64_t bits = Bits();
    std::memcpy(&bytes[i], &bits, std::min(sizeof(bits), count - i));
  }
  return bytes;
}

std::vector<int32_t> Random::Permutation(int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(values[i], values[Int(0, i + 1)]);
  return values;
}

float RoundTo(DType type, float value) {
  if (type == DType::kF32) return value;
  return type == DType::kF16 ? F16ToFloat(FloatToF16(value)) : BF16ToFloat(FloatToBF16(value));
}

}  // namespace nibble::test
