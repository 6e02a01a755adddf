#include "kernels/cpu/linear.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

// A panel stays in the first-level cache while this many tokens pass it from the second. It is a
// multiple of every register tile.
constexpr int kTokensPerPass = 96;

using PanelResults = float[kTokensPerPass * kPanelRows];

int NumPanels(const Projection& projection) {
  return DivideUp(projection.affine.weights->rows, kPanelRows);
}

int RowsInPanel(const PackedMatrix& matrix, int panel) {
  return std::min(kPanelRows, matrix.rows - panel * kPanelRows);
}

void ApplyAffine(const KernelTable& kernels, const Affine& affine, int panel, const Activations& in,
                 float* results) {
  kernels.multiply_panel(*affine.weights, panel, in, results);
  if (affine.bias == nullptr) return;
  for (int token = 0; token < in.num_tokens; ++token, results += kPanelRows) {
    kernels.add(results, affine.bias + panel * kPanelRows, RowsInPanel(*affine.weights, panel),
                results);
  }
}

// `out` is the row of the first token of `in`.
void ProjectPanel(const KernelTable& kernels, const Projection& projection, int panel,
                  const Activations& in, float* out) {
  alignas(kCacheLine) PanelResults results;
  ApplyAffine(kernels, projection.affine, panel, in, results);
  if (projection.gate.weights != nullptr) {
    alignas(kCacheLine) PanelResults gates;
    ApplyAffine(kernels, projection.gate, panel, in, gates);
    kernels.gated_activation(projection.activation, gates, results, in.num_tokens * kPanelRows,
                             results);
  }
  const PackedMatrix& matrix = *projection.affine.weights;
  kernels.store_panel(results, in.num_tokens, RowsInPanel(matrix, panel), projection.adds_to_out,
                      matrix.rows, out + panel * kPanelRows);
}

void ProjectPanels(const KernelTable& kernels, const Projection& projection, int begin, int end,
                   const Activations& in) {
  const PackedMatrix& matrix = *projection.affine.weights;
  for (int64_t token = 0; token < in.num_tokens; token += kTokensPerPass) {
    Activations pass = in;
    if (in.values != nullptr) pass.values += token * matrix.cols;
    if (in.blocks != nullptr) pass.blocks += token * matrix.cols / kBlockCols;
    pass.num_tokens = std::min<int>(kTokensPerPass, in.num_tokens - token);
    for (int panel = begin; panel < end; ++panel) {
      ProjectPanel(kernels, projection, panel, pass, projection.out + token * matrix.rows);
    }
  }
}

}  // namespace

void Linear(const Context& context, std::span<const Projection> projections,
            const Activations& in) {
  int num_panels = 0;
  for (const Projection& projection : projections) num_panels += NumPanels(projection);
  context.pool.ForRanges(num_panels, 2, [&](int begin, int end) {
    for (const Projection& projection : projections) {
      const int count = NumPanels(projection);
      ProjectPanels(context.kernels, projection, std::max(begin, 0), std::min(end, count), in);
      begin -= count;
      end -= count;
    }
  });
}

void DequantizeInt4(const Context& context, const DequantizeInt4Params& params) {
  context.pool.ForRanges(params.rows, 4, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) context.kernels.dequantize_row(params, row);
  });
}

}  // namespace nibble::cpu
