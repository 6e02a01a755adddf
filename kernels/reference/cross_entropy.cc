#include "kernels/reference/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference/sampling.h"

namespace nibble::reference {

RowLoss CrossEntropy(std::span<const float> logits, int32_t label, float scale,
                     std::span<const float> incoming) {
  RowLoss result = {.gradients = {incoming.begin(), incoming.end()}};
  result.gradients.resize(logits.size());
  if (label == kIgnoredLabel) return result;

  const std::vector<double> logprobs = LogProbabilities(logits);
  result.loss = -logprobs[label];
  result.correct = logits[label] >= *std::max_element(logits.begin(), logits.end());
  for (int i = 0; i < std::ssize(logits); ++i) {
    result.gradients[i] += scale * (std::exp(logprobs[i]) - (i == label ? 1 : 0));
  }
  return result;
}

}  // namespace nibble::reference
