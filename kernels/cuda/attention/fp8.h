// The 8-bit floats of the KV cache (e4m3): a sign, four bits of exponent and three of fraction.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace nibble::cuda {

constexpr float kLargestFp8 = 448;

// Rounds to nearest even, and saturates.
constexpr uint8_t FloatToFp8(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  const uint32_t body = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
  if (body > 0x7F800000) return 0x7F;  // NaN.
  const uint32_t magnitude = std::min(body, std::bit_cast<uint32_t>(float{kLargestFp8}));
  // Subnormals are spaced as the numbers from 2^-6 up are. Floats 2^20 times as large have that
  // spacing too, so adding one does the rounding.
  const uint32_t exponent = std::max(magnitude >> 23, 127U - 6);
  const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>((exponent + 20) << 23);
  return sign | ((exponent - (127 - 6)) * 8 + (std::bit_cast<uint32_t>(sum) & 0xFF));
}

}  // namespace nibble::cuda
