#include "kernels/cpu/low_rank.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

// A task's tokens stay in a core's cache while the rows of a factor pass them.
constexpr int kLowRankTokens = 8;
constexpr int kLowRankCols = 4 * kPanelRows;

// hidden = scale * in * factor', for one task's tokens. Both sides are `cols` wide.
void ProjectTokens(const KernelTable& kernels, const LowRankTerm& term, int task, const float* in,
                   int cols, Strided<const float> factor, float* hidden) {
  const size_t first = static_cast<size_t>(task) * kLowRankTokens;
  kernels.multiply_rows({.left_rows = std::min<int>(kLowRankTokens, term.num_tokens - first),
                         .right_rows = term.factors.rank,
                         .cols = cols,
                         .left = {in + first * cols, static_cast<size_t>(cols)},
                         .right = factor,
                         .scale = term.factors.scale,
                         .out = hidden + first * term.factors.rank});
}

// Adds narrow' * wide to a factor's gradient, in the columns of one task.
void AddFactorGradient(const KernelTable& kernels, const LowRankTerm& term, int task,
                       const float* narrow, const float* wide, int cols, Strided<float> gradient) {
  const int first = task * kLowRankCols;
  kernels.multiply({.rows = term.factors.rank,
                    .cols = std::min(kLowRankCols, cols - first),
                    .depth = term.num_tokens,
                    .left = {narrow, static_cast<size_t>(term.factors.rank)},
                    .right = {wide + first, static_cast<size_t>(cols)},
                    .out = {gradient.data + first, gradient.row_stride},
                    .adds = true,
                    .left_is_turned = true});
}

}  // namespace

void ProjectDown(const Context& context, std::span<const LowRankTerm> terms, const float* in) {
  int num_tasks = 0;
  for (const LowRankTerm& term : terms) num_tasks += DivideUp(term.num_tokens, kLowRankTokens);
  context.pool.ForEach(num_tasks, [&](int task, int /*thread*/) {
    const LowRankTerm* term = terms.data();
    for (; task * kLowRankTokens >= term->num_tokens; ++term) {
      task -= DivideUp(term->num_tokens, kLowRankTokens);
    }
    const size_t cols = term->factors.cols;
    ProjectTokens(context.kernels, *term, task, in + term->first_token * cols, term->factors.cols,
                  {term->factors.down, cols}, term->hidden);
  });
}

void LowRankBackward(const Context& context, const LowRankTerm& term, const float* in,
                     const LowRankGradients& gradients) {
  const KernelTable& kernels = context.kernels;
  const LowRankFactors& factors = term.factors;
  const size_t cols = factors.cols;
  context.pool.ForEach(DivideUp(term.num_tokens, kLowRankTokens), [&](int task, int /*thread*/) {
    ProjectTokens(kernels, term, task, gradients.out, factors.rows, {factors.up, factors.up_stride},
                  gradients.hidden);
  });
  context.pool.ForEach(DivideUp(factors.rows, kLowRankCols), [&](int task, int /*thread*/) {
    AddFactorGradient(kernels, term, task, term.hidden, gradients.out, factors.rows,
                      {gradients.factors.up, gradients.factors.up_stride});
  });
  context.pool.ForEach(DivideUp(factors.cols, kLowRankCols), [&](int task, int /*thread*/) {
    AddFactorGradient(kernels, term, task, gradients.hidden, in, factors.cols,
                      {gradients.factors.down, cols});
    if (gradients.in == nullptr) return;
    const int first = task * kLowRankCols;
    kernels.multiply({.rows = term.num_tokens,
                      .cols = std::min(kLowRankCols, factors.cols - first),
                      .depth = factors.rank,
                      .left = {gradients.hidden, static_cast<size_t>(factors.rank)},
                      .right = {factors.down + first, cols},
                      .out = {gradients.in + first, cols},
                      .adds = true});
  });
}

}  // namespace nibble::cpu
