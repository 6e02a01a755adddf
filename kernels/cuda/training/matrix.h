// The view through which the kernels of training see rows of bf16.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nibble::cuda {

// Unless a kernel says otherwise, every row starts at a multiple of 16 bytes.
struct Matrix {
  uint16_t* data = nullptr;
  int row_stride = 0;  // In elements.

  constexpr uint16_t* Row(int row) const { return data + static_cast<size_t>(row) * row_stride; }
  constexpr Matrix From(int row, int col) const { return {Row(row) + col, row_stride}; }
};

}  // namespace nibble::cuda
