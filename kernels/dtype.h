// Floating-point element types, and scalar conversions that round to nearest even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace nibble {

enum class DType { kF32, kF16, kBF16 };

constexpr int SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

constexpr float BF16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t FloatToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return (bits >> 16) | 0x40;  // NaN stays NaN.
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

constexpr float F16ToFloat(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t body = uint32_t{bits & 0x7FFFU} << 13;
  if (body >= 0x7C00U << 13) return std::bit_cast<float>(sign | body | 0x7F800000);
  // The multiplication moves the exponent's bias from 15 to 127 and normalizes subnormals.
  const float magnitude = std::bit_cast<float>(body) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

constexpr uint16_t FloatToF16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t body = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
  if (body > 0x7F800000) return sign | 0x7E00;
  if (body >= 0x47800000) return sign | 0x7C00;  // 65536 and above.
  if (body < 0x38800000) {
    // Below 2^-14 the result is subnormal. Floats near 0.5 are 2^-24 apart, as subnormals are, so
    // the addition does the rounding.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(body) + 0.5F) - 0x3F000000);
  }
  return sign | ((body - (112U << 23) + 0xFFF + ((body >> 13) & 1)) >> 13);
}

// Element `index` of an aligned array of `type`.
inline float LoadAs(DType type, const void* data, size_t index) {
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == DType::kF16 ? F16ToFloat(bits) : BF16ToFloat(bits);
}

inline void StoreAs(DType type, void* data, size_t index, float value) {
  if (type == DType::kF32) {
    static_cast<float*>(data)[index] = value;
    return;
  }
  static_cast<uint16_t*>(data)[index] =
      type == DType::kF16 ? FloatToF16(value) : FloatToBF16(value);
}

}  // namespace nibble
