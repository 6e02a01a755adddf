#include "kernels/cpu/linear.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

// A panel stays in the first-level cache while this many tokens pass it from the second. It is a
// multiple of every register tile.
constexpr int kTokensPerPass = 96;
// The last pass takes in a few more, for which unpacking the weights again would not pay.
constexpr int kMaxPassTokens = kTokensPerPass * 3 / 2;

using PanelResults = float[kMaxPassTokens * kPanelRows];

int NumPanels(const Projection& projection) {
  return DivideUp(projection.affine.weights->rows, kPanelRows);
}

int RowsInPanel(const PackedMatrix& matrix, int panel) {
  return std::min(kPanelRows, matrix.rows - panel * kPanelRows);
}

void MultiplyExpanded(const KernelTable& kernels, const PackedMatrix& matrix, int panel,
                      const Activations& in, float* results) {
  constexpr int kBlocksAtOnce = 8;  // They take half of the first-level cache.
  for (int col = 0; col < matrix.cols; col += kBlocksAtOnce * kBlockCols) {
    alignas(kCacheLine) ExpandedBlock blocks[kBlocksAtOnce];
    const int count = std::min(kBlocksAtOnce, (matrix.cols - col) / kBlockCols);
    for (int i = 0; i < count; ++i) {
      kernels.expand(matrix, panel, 1, col + i * kBlockCols, &blocks[i]);
    }
    kernels.multiply({.rows = in.num_tokens,
                      .cols = kPanelRows,
                      .depth = count * kBlockCols,
                      .left = {in.values + col, static_cast<size_t>(matrix.cols)},
                      .right = {reinterpret_cast<const float*>(blocks), kPanelRows},
                      .out = {results, kPanelRows},
                      .adds = col > 0});
  }
}

// Consecutive tokens of the input.
struct TokenPass {
  Activations in;
  int first_token;
};

void AddLowRankTerms(const KernelTable& kernels, const Affine& affine, int panel,
                     const TokenPass& pass, float* results) {
  for (const LowRankTerm& term : affine.terms) {
    const int begin = std::max(term.first_token, pass.first_token);
    const int end =
        std::min(term.first_token + term.num_tokens, pass.first_token + pass.in.num_tokens);
    if (begin >= end) continue;
    const size_t rank = term.factors.rank;
    kernels.multiply({.rows = end - begin,
                      .cols = RowsInPanel(*affine.weights, panel),
                      .depth = term.factors.rank,
                      .left = {term.hidden + (begin - term.first_token) * rank, rank},
                      .right = {term.factors.up + panel * kPanelRows, term.factors.up_stride},
                      .out = {results + (begin - pass.first_token) * kPanelRows, kPanelRows},
                      .adds = true});
  }
}

void ApplyAffine(const KernelTable& kernels, const Affine& affine, int panel, const TokenPass& pass,
                 float* results) {
  const Activations& in = pass.in;
  if (affine.weights->format.quantized() && in.blocks == nullptr) {
    MultiplyExpanded(kernels, *affine.weights, panel, in, results);
  } else {
    kernels.multiply_panel(*affine.weights, panel, in, results);
  }
  AddLowRankTerms(kernels, affine, panel, pass, results);
  if (affine.bias == nullptr) return;
  for (int token = 0; token < in.num_tokens; ++token, results += kPanelRows) {
    kernels.add(results, affine.bias + panel * kPanelRows, RowsInPanel(*affine.weights, panel),
                results);
  }
}

void ProjectPanel(const KernelTable& kernels, const Projection& projection, int panel,
                  const TokenPass& pass) {
  const int num_tokens = pass.in.num_tokens;
  alignas(kCacheLine) PanelResults results;
  if (projection.gate.weights == nullptr) {
    ApplyAffine(kernels, projection.affine, panel, pass, results);
  } else {
    alignas(kCacheLine) PanelResults gates;
    ApplyAffine(kernels, projection.gate, panel, pass, gates);  // First, as it is in memory.
    ApplyAffine(kernels, projection.affine, panel, pass, results);
    kernels.gated_activation(projection.activation, gates, results, num_tokens * kPanelRows,
                             results);
  }
  const PackedMatrix& matrix = *projection.affine.weights;
  float* out = projection.out + static_cast<size_t>(pass.first_token) * matrix.rows;
  kernels.store_panel(results, num_tokens, RowsInPanel(matrix, panel), projection.adds_to_out,
                      matrix.rows, out + panel * kPanelRows);
}

int NumPasses(int num_tokens) {
  return std::max(DivideUp(num_tokens - (kMaxPassTokens - kTokensPerPass), kTokensPerPass), 1);
}

TokenPass PassOf(Activations in, int cols, int index) {
  const int first = index * kTokensPerPass;
  if (in.values != nullptr) in.values += int64_t{first} * cols;
  if (in.blocks != nullptr) in.blocks += int64_t{first} * cols / kBlockCols;
  in.num_tokens = index + 1 < NumPasses(in.num_tokens) ? kTokensPerPass : in.num_tokens - first;
  return {in, first};
}

}  // namespace

void Linear(const Context& context, std::span<const Projection> projections,
            const Activations& in) {
  int num_panels = 0;
  for (const Projection& projection : projections) num_panels += NumPanels(projection);
  // Tasks count through the panels of one pass after another, so that a thread stays with few
  // tokens, which its second-level cache can hold.
  context.pool.ForRanges(NumPasses(in.num_tokens) * num_panels, 2, [&](int begin, int end) {
    for (int pass_index = begin / num_panels; pass_index * num_panels < end; ++pass_index) {
      int first_task = pass_index * num_panels;
      for (const Projection& projection : projections) {
        const TokenPass pass = PassOf(in, projection.affine.weights->cols, pass_index);
        const int end_task = first_task + NumPanels(projection);
        for (int task = std::max(begin, first_task); task < std::min(end, end_task); ++task) {
          ProjectPanel(context.kernels, projection, task - first_task, pass);
        }
        first_task = end_task;
      }
    }
  });
}

void DequantizeInt4(const Context& context, const DequantizeInt4Params& params) {
  context.pool.ForRanges(params.rows, 4, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) context.kernels.dequantize_row(params, row);
  });
}

}  // namespace nibble::cpu
