// The layout of the 16-bit activations that a linear layer reads.
#pragma once

#include <cstddef>

namespace nibble::cuda {

// Panels of 256 rows by 64 columns: [rows / 256][cols / 64][256][64]. Within a row of a panel (128
// bytes) the 16-byte pieces are swizzled by the row. That is the layout which tensor cores want in
// shared memory, so a tile arrives there by a plain linear copy. Columns are padded to a multiple
// of 128, and the padding must hold zeros.
struct Activations {
  static constexpr int kPanelRows = 256;
  static constexpr int kPanelCols = 64;

  void* data = nullptr;
  int cols = 0;

  constexpr int NumPanelsAcross() const { return (cols + 127) / 128 * 2; }

  // The room that `rows` rows need, in elements.
  constexpr size_t Size(int rows) const {
    const size_t panels_down = (rows + kPanelRows - 1) / kPanelRows;
    return panels_down * NumPanelsAcross() * kPanelRows * kPanelCols;
  }

  // In elements. Runs of 8 columns that start at a multiple of 8 are contiguous.
  constexpr size_t Index(unsigned row, unsigned col) const {
    const size_t panel = row / kPanelRows * NumPanelsAcross() + col / kPanelCols;
    const size_t line = panel * kPanelRows + row % kPanelRows;
    return line * kPanelCols + ((col % kPanelCols) ^ (row % 8 * 8));
  }
};

}  // namespace nibble::cuda
