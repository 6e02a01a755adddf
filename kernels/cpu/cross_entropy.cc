#include "kernels/cpu/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace nibble::cpu {
namespace {

// Pieces are summed in floats and their sums in a double, so that long rows lose no precision.
constexpr int kLogitsPerPiece = 2048;

// Returns the sum of exp(logit - largest), and leaves the terms in `weights` unless it is null.
double SumOfWeights(const KernelTable& kernels, const float* logits, int count, float largest,
                    float* weights) {
  const LogitWeighting weighting = {largest, std::numbers::log2e_v<float>, -INFINITY, 0};
  float discarded[kLogitsPerPiece];
  double total = 0;
  for (int i = 0; i < count; i += kLogitsPerPiece) {
    total += kernels.weigh(weighting, logits + i, std::min(kLogitsPerPiece, count - i),
                           weights != nullptr ? weights + i : discarded);
  }
  return total;
}

void CrossEntropyOfRow(const KernelTable& kernels, const CrossEntropyParams& params, int row) {
  const int count = params.vocab_size;
  const int32_t label = params.labels[row];
  const size_t start = row * params.row_stride;
  float* gradients = params.gradients != nullptr ? params.gradients + start : nullptr;
  float loss = 0;
  bool correct = false;
  if (label != kIgnoredLabel) {
    const float* logits = params.logits + start;
    const float largest = kernels.largest(logits, count);
    const float deficit = largest - logits[label];
    const double total = SumOfWeights(kernels, logits, count, largest, gradients);
    loss = std::isfinite(largest) ? deficit + std::log(total) : NAN;
    correct = deficit == 0;
    if (gradients != nullptr) {
      kernels.scale(gradients, std::isfinite(largest) ? params.scale / total : NAN, count,
                    gradients);
      gradients[label] -= params.scale;
    }
  } else if (gradients != nullptr) {
    std::fill_n(gradients, count, 0.F);
  }
  if (gradients != nullptr && params.incoming != nullptr) {
    kernels.add(gradients, params.incoming + start, count, gradients);
  }
  if (params.losses != nullptr) params.losses[row] = loss;
  if (params.correct != nullptr) params.correct[row] = correct ? 1 : 0;
}

}  // namespace

void CrossEntropy(const Context& context, const CrossEntropyParams& params) {
  context.pool.ForEach(params.num_rows, [&](int row, int /*thread*/) {
    CrossEntropyOfRow(context.kernels, params, row);
  });
}

}  // namespace nibble::cpu
