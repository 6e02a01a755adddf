#include "kernels/cpu/linear_backward.h"

#include <algorithm>

#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

// This many rows by kPanelRows columns take half of the first-level cache.
constexpr int kTurnedRows = 256;
constexpr int kBlockHalves = kBlockCols / kPanelRows;

// Some rows of a block of columns, each half as [row][col].
using TurnedBlock = float[kBlockHalves][kTurnedRows * kPanelRows];

void ExpandTurned(const KernelTable& kernels, const PackedMatrix& matrix, int first_row,
                  int num_rows, int col, TurnedBlock& out) {
  constexpr int kPanelsAtOnce = 4;
  for (int row = 0; row < num_rows;) {
    alignas(kCacheLine) ExpandedBlock blocks[kPanelsAtOnce];
    kernels.expand(matrix, (first_row + row) / kPanelRows, kPanelsAtOnce, col, blocks);
    for (const ExpandedBlock& block : blocks) {
      for (int half = 0; half < kBlockHalves; ++half) {
        Transpose(block[half * kPanelRows], kPanelRows, kPanelRows, kPanelRows,
                  out[half] + row * kPanelRows, kPanelRows);
      }
      row += kPanelRows;
    }
  }
}

void AddToInputs(const KernelTable& kernels, const LinearBackwardParams& params, int col,
                 const float* sums) {
  const int cols = params.weights->cols;
  const int count = std::min(kBlockCols, cols - col);
  float* out = params.in_gradients;
  for (int token = 0; token < params.num_tokens; ++token, sums += kBlockCols, out += cols) {
    if (params.input_order.empty()) {
      kernels.add(out + col, sums, count, out + col);
    } else {
      for (int i = 0; i < count; ++i) out[params.input_order[col + i]] += sums[i];
    }
  }
}

// One thread takes a block of columns down all the rows, so its sums have one order.
void BackwardOfBlock(const KernelTable& kernels, const LinearBackwardParams& params, int col) {
  alignas(kCacheLine) float sums[kMaxBackwardTokens * kBlockCols];
  const int rows = params.weights->rows;
  for (int row = 0; row < rows; row += kTurnedRows) {
    const int depth = std::min(kTurnedRows, rows - row);
    alignas(kCacheLine) TurnedBlock turned;
    ExpandTurned(kernels, *params.weights, row, depth, col, turned);
    for (int half = 0; half < kBlockHalves; ++half) {
      kernels.multiply({.rows = params.num_tokens,
                        .cols = kPanelRows,
                        .depth = depth,
                        .left = {params.out_gradients + row, static_cast<size_t>(rows)},
                        .right = {turned[half], kPanelRows},
                        .out = {sums + half * kPanelRows, kBlockCols},
                        .adds = row > 0});
    }
  }
  AddToInputs(kernels, params, col, sums);
}

}  // namespace

void LinearBackward(const Context& context, const LinearBackwardParams& params) {
  context.pool.ForEach(DivideUp(params.weights->cols, kBlockCols), [&](int block, int /*thread*/) {
    BackwardOfBlock(context.kernels, params, block * kBlockCols);
  });
}

}  // namespace nibble::cpu
