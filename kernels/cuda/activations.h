// The layout of the 16-bit activations that a linear layer reads.
#pragma once

#include <cstddef>

namespace nibble::cuda {

// Panels of 64 columns, each holding every row: [cols / 64][row_capacity][64]. Within a row of a
// panel (128 bytes) the 16-byte pieces are swizzled by the row. That is the layout which tensor
// cores want in shared memory, so a tile arrives there by a plain linear copy.
struct Activations {
  static constexpr int kPanelCols = 64;

  void* data = nullptr;
  int row_capacity = 0;  // A multiple of 256, the tallest tile.

  // In elements. Runs of 8 columns that start at a multiple of 8 are contiguous.
  constexpr size_t Index(int row, int col) const {
    const size_t line = static_cast<size_t>(col / kPanelCols) * row_capacity + row;
    return line * kPanelCols + ((col % kPanelCols) ^ (row % 8 * 8));
  }
};

}  // namespace nibble::cuda
