#include "kernels/cpu/linear_backward.h"

#include <algorithm>

#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

// Of floats, this many rows by kPanelRows columns take half of the first-level cache.
constexpr int kTurnedRows = 4 * kStackRows;
constexpr int kBlockHalves = kBlockCols / kPanelRows;

using BackwardStack = ExpandedBlock[kStackPanels];

void SumIntegerProducts(const KernelTable& kernels, const LinearBackwardParams& params, int col,
                        float* sums) {
  for (int row = 0; row < params.weights->rows; row += kStackRows) {
    alignas(kCacheLine) BackwardStack stack;
    kernels.expand(*params.weights, row / kPanelRows, kStackPanels, col, stack);
    kernels.multiply_stack(stack, params.blocks + NumGradientBlocks(params.num_tokens, row),
                           params.num_tokens, sums);
  }
}

void SumFloatProducts(const KernelTable& kernels, const LinearBackwardParams& params, int col,
                      float* sums) {
  const int rows = params.weights->rows;
  for (int first = 0; first < rows; first += kTurnedRows) {
    const int depth = std::min(kTurnedRows, rows - first);
    alignas(kCacheLine) float turned[kBlockHalves][kTurnedRows * kPanelRows];
    for (int row = 0; row < depth; row += kStackRows) {
      alignas(kCacheLine) BackwardStack stack;
      kernels.expand(*params.weights, (first + row) / kPanelRows, kStackPanels, col, stack);
      for (int i = 0; i < kStackPanels * kBlockHalves; ++i) {
        const int panel = i / kBlockHalves;
        const int half = i % kBlockHalves;
        Transpose(stack[panel][half * kPanelRows], kPanelRows, kPanelRows, kPanelRows,
                  turned[half] + (row + panel * kPanelRows) * kPanelRows, kPanelRows);
      }
    }
    for (int half = 0; half < kBlockHalves; ++half) {
      kernels.multiply({.rows = params.num_tokens,
                        .cols = kPanelRows,
                        .depth = depth,
                        .left = {params.out_gradients + first, static_cast<size_t>(rows)},
                        .right = {turned[half], kPanelRows},
                        .out = {sums + half * kPanelRows, kBlockCols},
                        .adds = true});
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
  std::fill_n(sums, params.num_tokens * kBlockCols, 0.F);
  (params.blocks != nullptr ? SumIntegerProducts : SumFloatProducts)(kernels, params, col, sums);
  AddToInputs(kernels, params, col, sums);
}

}  // namespace

void LinearBackward(const Context& context, const LinearBackwardParams& params) {
  const int rows = params.weights->rows;
  if (params.blocks != nullptr) {
    context.pool.ForRanges(params.num_tokens, 4, [&](int begin, int end) {
      for (int token = begin; token < end; ++token) {
        context.kernels.quantize_gradients(params.out_gradients + static_cast<size_t>(token) * rows,
                                           rows, params.num_tokens, params.blocks + token);
      }
    });
  }
  context.pool.ForEach(DivideUp(params.weights->cols, kBlockCols), [&](int block, int /*thread*/) {
    BackwardOfBlock(context.kernels, params, block * kBlockCols);
  });
}

}  // namespace nibble::cpu
