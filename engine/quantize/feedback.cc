#include "engine/quantize/feedback.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nibble::quantize {
namespace {

using Samples = std::span<const std::span<const float>>;

// The lower half of a square matrix: panel p ends with its own diagonal block.
using Triangle = std::vector<Panel>;

// A panel of this many tokens takes half of a first-level cache.
constexpr size_t kSlabTokens = 256;

std::vector<float> SumsOfSquares(const Workers& workers, Samples samples, int width) {
  std::vector<float> squares(width);
  workers.ForEach(width / kPanelRows, [&](int panel) {
    Column sums = {};
    for (const std::span<const float> sample : samples) {
      for (size_t at = panel * kPanelRows; at < sample.size(); at += width) {
        for (int i = 0; i < kPanelRows; ++i) sums[i] += sample[at + i] * sample[at + i];
      }
    }
    std::copy(sums.begin(), sums.end(), &squares[panel * kPanelRows]);
  });
  if (!std::all_of(squares.begin(), squares.end(), [](float sum) { return std::isfinite(sum); })) {
    throw Error(ErrorKind::kBadModel, "its inputs on the calibration text are not finite");
  }
  return squares;
}

// hessian += X'X, where X is the given columns of `slab`. `transposed` is scratch space.
void AddSlab(const Workers& workers, std::span<const float> slab, std::span<const int> columns,
             std::vector<float>& transposed, Triangle& hessian) {
  const size_t width = columns.size();
  const size_t tokens = slab.size() / width;
  const auto num_panels = static_cast<int>(hessian.size());
  transposed.resize(slab.size());
  std::vector<int> steps(width);
  for (size_t step = 0; step < width; ++step) steps[columns[step]] = static_cast<int>(step);
  workers.ForEach(num_panels, [&](int panel) {
    for (int col = panel * kPanelRows; col < (panel + 1) * kPanelRows; ++col) {
      float* row = &transposed[steps[col] * tokens];
      for (size_t token = 0; token < tokens; ++token) row[token] = slab[token * width + col];
    }
  });
  workers.ForEach(num_panels, [&](int panel) {
    std::array<Column, kSlabTokens> own;
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const float* row = &transposed[(panel * kPanelRows + lane) * tokens];
      for (size_t token = 0; token < tokens; ++token) own[token][lane] = row[token];
    }
    AddProduct(workers.context.kernels, transposed.data(), {own.data(), tokens}, hessian[panel]);
  });
}

Triangle SumProducts(const Workers& workers, Samples samples, std::span<const int> columns) {
  Triangle hessian;
  for (size_t end = kPanelRows; end <= columns.size(); end += kPanelRows) hessian.emplace_back(end);
  const size_t slab_size = kSlabTokens * columns.size();
  std::vector<float> transposed;
  for (const std::span<const float> sample : samples) {
    for (size_t at = 0; at < sample.size(); at += slab_size) {
      const auto slab = sample.subspan(at, std::min(slab_size, sample.size() - at));
      AddSlab(workers, slab, columns, transposed, hessian);
    }
  }
  return hessian;
}

// Raises the diagonal, which ascends, and returns by how much. Few tokens show correlations that
// other text will not have, so the share grows with the width per token. It is a share of each
// input's own size, since the mean is ruled by a few inputs that are thousands of times the rest.
std::vector<float> Damp(Triangle& hessian, size_t num_tokens) {
  const size_t width = hessian.size() * kPanelRows;
  const auto diagonal = [&](size_t k) -> float& {
    return hessian[k / kPanelRows][k][k % kPanelRows];
  };
  const float share = 0.01F + 0.2F * static_cast<float>(width) / static_cast<float>(num_tokens);
  const float floor = std::max(0.01F * diagonal(width / 2), 1e-20F);  // For inputs that were all 0.
  std::vector<float> damping(width);
  for (size_t k = 0; k < width; ++k) {
    damping[k] = share * diagonal(k) + floor;
    diagonal(k) += damping[k];
  }
  return damping;
}

// Cholesky's factorization, in place and a block of columns at a time. Rounding could make a pivot
// less than its damping, which in exact arithmetic it never is.
void Factor(const Workers& workers, std::span<const float> damping, Triangle& matrix) {
  const auto num_panels = static_cast<int>(matrix.size());
  std::vector<float> negated;  // The block's own rows, left of the diagonal.
  for (int block = 0; block < num_panels; ++block) {
    const size_t first = block * kPanelRows;
    const Column* diagonal = &matrix[block][first];
    negated.resize(kPanelRows * first);
    for (size_t j = 0; j < first; ++j) {
      for (int k = 0; k < kPanelRows; ++k) negated[k * first + j] = -matrix[block][j][k];
    }
    Column pivots;
    const auto eliminate = [&](int panel) {
      const std::span<Column> own(&matrix[panel][first], kPanelRows);
      AddProduct(workers.context.kernels, negated.data(), {matrix[panel].data(), first}, own);
      for (int k = 0; k < kPanelRows; ++k) {
        for (int j = 0; j < k; ++j) AddScaled(own[k], -diagonal[j][k], own[j]);
        if (panel == block) pivots[k] = std::sqrt(std::max(own[k][k], damping[first + k]));
        const float inverse = 1 / pivots[k];
        for (float& value : own[k]) value *= inverse;
        if (panel == block) own[k][k] = pivots[k];
      }
    };
    eliminate(block);
    workers.ForEach(num_panels - block - 1, [&](int index) { eliminate(block + 1 + index); });
  }
}

void FillBlock(const Triangle& factor, int index, Feedback& feedback) {
  const size_t first = index * kPanelRows;
  Feedback::Block& block = feedback.blocks[index];
  block.later.reserve(kPanelRows * (feedback.columns.size() - first - kPanelRows));
  for (int k = 0; k < kPanelRows; ++k) {
    const float pivot = factor[index][first + k][k];
    feedback.costs[feedback.columns[first + k]] = pivot * pivot;
    AddScaled(block.within[k], 1 / pivot, factor[index][first + k]);
    for (size_t panel = index + 1; panel < factor.size(); ++panel) {
      Column shares = {};
      AddScaled(shares, 1 / pivot, factor[panel][first + k]);
      block.later.insert(block.later.end(), shares.begin(), shares.end());
    }
  }
}

}  // namespace

Feedback ComputeFeedback(const Workers& workers, Samples samples, int width) {
  const std::vector<float> squares = SumsOfSquares(workers, samples, width);
  Feedback feedback = {std::vector<int>(width), std::vector<float>(width),
                       std::vector<Feedback::Block>(width / kPanelRows)};
  std::iota(feedback.columns.begin(), feedback.columns.end(), 0);
  std::stable_sort(feedback.columns.begin(), feedback.columns.end(),
                   [&](int a, int b) { return squares[a] < squares[b]; });
  size_t num_tokens = 0;
  for (const std::span<const float> sample : samples) num_tokens += sample.size() / width;

  Triangle matrix = SumProducts(workers, samples, feedback.columns);
  Factor(workers, Damp(matrix, num_tokens), matrix);
  workers.ForEach(width / kPanelRows, [&](int block) { FillBlock(matrix, block, feedback); });
  return feedback;
}

}  // namespace nibble::quantize
