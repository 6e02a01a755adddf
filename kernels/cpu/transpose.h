// Transposes matrices of floats.
#pragma once

#include <cstddef>
#include <cstring>

namespace nibble::cpu {

// Four rows of four.
inline void TransposeFour(const float* in, size_t in_stride, float* out, size_t out_stride) {
  using Four = float __attribute__((vector_size(16)));
  Four rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], in + i * in_stride, sizeof(Four));
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
    const Four mixed[] = {__builtin_shufflevector(rows[0], rows[2], 0, 4, 1, 5),
                          __builtin_shufflevector(rows[0], rows[2], 2, 6, 3, 7),
                          __builtin_shufflevector(rows[1], rows[3], 0, 4, 1, 5),
                          __builtin_shufflevector(rows[1], rows[3], 2, 6, 3, 7)};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) std::memcpy(out + i * out_stride, &rows[i], sizeof(Four));
}

// `in` is [rows][cols] and `out` [cols][rows]. They do not overlap.
inline void Transpose(const float* in, size_t in_stride, int rows, int cols, float* out,
                      size_t out_stride) {
  const int whole_rows = rows / 4 * 4;
  const int whole_cols = cols / 4 * 4;
  for (int row = 0; row < whole_rows; row += 4) {
    for (int col = 0; col < whole_cols; col += 4) {
      TransposeFour(in + row * in_stride + col, in_stride, out + col * out_stride + row,
                    out_stride);
    }
  }
  for (int row = whole_cols < cols ? 0 : whole_rows; row < rows; ++row) {
    for (int col = row < whole_rows ? whole_cols : 0; col < cols; ++col) {
      out[col * out_stride + row] = in[row * in_stride + col];
    }
  }
}

}  // namespace nibble::cpu
