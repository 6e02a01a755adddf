// The cache's 8-bit floats, from their definition.
#pragma once

#include <cmath>
#include <cstdint>

namespace nibble::cuda {

constexpr int kLargestFp8Bits = 0x7E;

inline float Fp8ToFloat(uint8_t bits) {
  if ((bits & 0x7F) > kLargestFp8Bits) return NAN;
  const int exponent = bits >> 3 & 15;
  const float fraction = (bits & 7) / 8.F;
  const float magnitude =
      exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return bits & 0x80 ? -magnitude : magnitude;
}

// Of two that are as near, the even one.
inline uint8_t NearestFp8(float value) {
  int bits = 0;
  for (; bits < kLargestFp8Bits; ++bits) {
    const float middle = (Fp8ToFloat(bits) + Fp8ToFloat(bits + 1)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && bits % 2 == 0)) break;
  }
  return bits | (std::signbit(value) ? 0x80 : 0);
}

}  // namespace nibble::cuda
