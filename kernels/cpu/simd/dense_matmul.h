// Products of matrices of floats that are not packed: those of adapters, and of attention in
// training.
#pragma once

#include "kernels/cpu/simd/plain_matmul.h"

namespace nibble::cpu {
namespace {

// Element [row][k] of a product's left side is at data[row * row_stride + k * step].
struct LeftOperand {
  const float* data;
  size_t row_stride;
  size_t step;
};

// kPanelRows columns of kTokens rows of the result.
template <int kTokens>
[[gnu::noinline]] void MultiplyDenseTile(const MatrixProduct& product, LeftOperand left,
                                         const float* right, float* out) {
  const size_t right_stride = product.right.row_stride;
  const size_t out_stride = product.out.row_stride;
  Tile<F32, kTokens> sums = {};
  if (product.adds)
    NIBBLE_FOR_TILE(t, v) sums[t][v] = Load(out + t * out_stride + v * kLanes);
  for (int k = product.depth; k > 0; --k, left.data += left.step, right += right_stride) {
    // The hardware does not follow so many streams.
    FetchToSecondCache(right + 2 * kPanelRows);
    F32 row[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) row[v] = Load(right + v * kLanes);
    NIBBLE_FOR_TILE(t, v)
      Pin(sums[t][v] = MulAdd(row[v], Splat(left.data[t * left.row_stride]), sums[t][v]));
  }
  NIBBLE_FOR_TILE(t, v) Store(sums[t][v], out + t * out_stride + v * kLanes);
}

// Covers the rows from `row` on with ever smaller tiles.
template <int kTokens>
NIBBLE_INLINE void MultiplyDenseTiles(const MatrixProduct& product, const LeftOperand& left,
                                      int row, int col) {
  for (; row + kTokens <= product.rows; row += kTokens) {
    MultiplyDenseTile<kTokens>(
        product, {left.data + row * left.row_stride, left.row_stride, left.step},
        product.right.data + col, product.out.data + row * product.out.row_stride + col);
  }
  if constexpr (kTokens > 1) {
    MultiplyDenseTiles<(kTokens > 6 ? 6 : kTokens - 1)>(product, left, row, col);
  }
}

inline void MultiplyDense(const MatrixProduct& product) {
  const size_t stride = product.left.row_stride;
  const LeftOperand left = product.left_is_turned ? LeftOperand{product.left.data, 1, stride}
                                                  : LeftOperand{product.left.data, stride, 1};
  int col = 0;
  for (; col + kPanelRows <= product.cols; col += kPanelRows) {
    MultiplyDenseTiles<kPlainTileTokens>(product, left, 0, col);
  }
  for (; col < product.cols; col += kLanes) {
    const int lanes = Min(kLanes, product.cols - col);
    for (int row = 0; row < product.rows; ++row) {
      float* out = product.out.data + row * product.out.row_stride + col;
      F32 sums = product.adds ? LoadSome(out, lanes) : F32{};
      for (int k = 0; k < product.depth; ++k) {
        sums = MulAdd(LoadSome(product.right.data + k * product.right.row_stride + col, lanes),
                      Splat(left.data[row * left.row_stride + k * left.step]), sums);
      }
      StoreSome(sums, lanes, out);
    }
  }
}

// Here a sum does cross lanes, but in the same way for every row.
template <int kLeft, int kRight>
[[gnu::noinline]] void MultiplyRowTile(const RowProducts& products, int first_left,
                                       int first_right) {
  const size_t left_stride = products.left.row_stride;
  const size_t right_stride = products.right.row_stride;
  const float* left = products.left.data + first_left * left_stride;
  const float* right = products.right.data + first_right * right_stride;
  F32 sums[kLeft][kRight] = {};
  const int whole = products.cols / kLanes * kLanes;
  for (int col = 0; col < whole; col += kLanes) {
    F32 lefts[kLeft];
    NIBBLE_FOR(i, kLeft) Pin(lefts[i] = Load(left + i * left_stride + col));
    NIBBLE_FOR(j, kRight) {
      F32 values = Load(right + j * right_stride + col);
      Pin(values);
      NIBBLE_FOR(i, kLeft) sums[i][j] = MulAdd(lefts[i], values, sums[i][j]);
    }
  }
  NIBBLE_FOR(i, kLeft) {
    NIBBLE_FOR(j, kRight) {
      float sum = SumOfLanes(sums[i][j]);
      for (int col = whole; col < products.cols; ++col) {
        sum += left[i * left_stride + col] * right[j * right_stride + col];
      }
      products.out[(first_left + i) * products.right_rows + first_right + j] = products.scale * sum;
    }
  }
}

inline void MultiplyRows(const RowProducts& products) {
  constexpr int kRight = 4;
  int j = 0;
  for (; j + kRight <= products.right_rows; j += kRight) {
    int i = 0;
    for (; i + 2 <= products.left_rows; i += 2) MultiplyRowTile<2, kRight>(products, i, j);
    if (i < products.left_rows) MultiplyRowTile<1, kRight>(products, i, j);
  }
  for (; j < products.right_rows; ++j) {
    for (int i = 0; i < products.left_rows; ++i) MultiplyRowTile<1, 1>(products, i, j);
  }
}

}  // namespace
}  // namespace nibble::cpu
