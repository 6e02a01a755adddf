#include "kernels/cpu/linear_backward.h"

#include <algorithm>

#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

void MultiplyStackOfFloats(const KernelTable& kernels, const LinearBackwardParams& params,
                           const ExpandedBlock* stack, int first_row, float* sums) {
  alignas(kCacheLine) float turned[kStackRows][kBlockCols];
  for (int p = 0; p < kStackPanels; ++p) {
    Transpose(stack[p][0], kPanelRows, kBlockCols, kPanelRows, turned[p * kPanelRows], kBlockCols);
  }
  const int rows = params.weights->rows;
  kernels.multiply({.rows = params.num_tokens,
                    .cols = kBlockCols,
                    .depth = std::min(kStackRows, rows - first_row),
                    .left = {params.out_gradients + first_row, static_cast<size_t>(rows)},
                    .right = {turned[0], kBlockCols},
                    .out = {sums, kBlockCols},
                    .adds = true});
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
  for (int row = 0; row < params.weights->rows; row += kStackRows) {
    alignas(kCacheLine) ExpandedBlock stack[kStackPanels];
    kernels.expand(*params.weights, row / kPanelRows, kStackPanels, col, stack);
    if (params.blocks == nullptr) {
      MultiplyStackOfFloats(kernels, params, stack, row, sums);
    } else {
      kernels.multiply_stack(stack, params.blocks + NumGradientBlocks(params.num_tokens, row),
                             params.num_tokens, sums);
    }
  }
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
