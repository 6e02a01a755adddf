// What blockwise int4 dequantization computes, on every device:
//
//   nibble(a, n) = (a[n / 2] >> 4 * (n % 2)) & 15
//   value(a, n)  = the nibble as 0..15, or as -8..7 when signed
//   zero         = zeros ? value(zeros, row * zero_stride + col / group_size) : (signed ? 0 : 8)
//   level        = value(packed, row * packed_stride + col) - zero
//   out[row * out_stride + col] = scales[row * scale_stride + col / group_size] * level
//
// The product is rounded to fp16 once, to nearest even, so every device gives the same bits (a NaN
// may be any NaN).
#pragma once

#include <cstdint>

namespace nibble {

struct DequantizeInt4Params {
  uint16_t* out = nullptr;           // fp16, aligned to 16 bytes.
  const uint8_t* packed = nullptr;   // Aligned to 4 bytes.
  const uint16_t* scales = nullptr;  // fp16.
  const uint8_t* zeros = nullptr;    // Optional; packed and signed as the weights are.
  int rows = 0;
  int cols = 0;           // A multiple of 8.
  int group_size = 0;     // A multiple of 8. A row's last group may be short.
  int out_stride = 0;     // In elements, a multiple of 8.
  int packed_stride = 0;  // In nibbles, a multiple of 8.
  int scale_stride = 0;   // In elements.
  int zero_stride = 0;    // In nibbles; it may be odd.
  bool is_signed = false;
};

}  // namespace nibble
