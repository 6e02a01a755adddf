#include "kernels/reference/sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace nibble::reference {
namespace {

bool AreUsable(std::span<const float> logits) {
  return std::all_of(logits.begin(), logits.end(), [](float x) { return x < INFINITY; }) &&
         std::any_of(logits.begin(), logits.end(), [](float x) { return x > -INFINITY; });
}

std::vector<float> Adjusted(std::span<const float> logits, const SampleRow& row,
                            std::span<const LogitAdjustment> adjustments,
                            std::span<const uint32_t> masks) {
  std::vector<float> result(logits.begin(), logits.end());
  for (int i = row.adjustments_begin; i < row.adjustments_end; ++i) {
    const auto& [token, penalty, bias] = adjustments[i];
    const float x = logits[token];
    const float penalized = std::min(x > 0 ? x / penalty : x * penalty, FLT_MAX);
    result[token] = std::min(penalized + bias, FLT_MAX);
  }
  for (size_t token = 0; token < result.size() && row.mask_begin != kNoMask; ++token) {
    if ((masks[row.mask_begin + token / 32] >> token % 32 & 1) == 0) result[token] = -INFINITY;
  }
  return result;
}

// Zeroes the weights of the logits below `floor`, and returns the sum of the rest.
double KeepFrom(float floor, const std::vector<float>& logits, std::vector<double>& weights) {
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits[i] < floor) weights[i] = 0;
  }
  return std::accumulate(weights.begin(), weights.end(), 0.0);
}

std::vector<int> IdsByLogit(std::span<const float> logits) {
  std::vector<int> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const float* x = logits.data();
  std::stable_sort(ids.begin(), ids.end(), [x](int a, int b) { return x[a] > x[b]; });
  return ids;
}

}  // namespace

std::vector<double> LogProbabilities(std::span<const float> logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  std::vector<double> result(logits.begin(), logits.end());
  for (double& value : result) value = value - largest - std::log(total);
  return result;
}

std::vector<double> TokenChances(std::span<const float> logits, const SampleRow& row,
                                 std::span<const LogitAdjustment> adjustments,
                                 std::span<const uint32_t> masks) {
  if (!AreUsable(logits)) return {};
  const std::vector<float> adjusted = Adjusted(logits, row, adjustments, masks);
  if (!AreUsable(adjusted)) return {};
  const std::vector<int> ids = IdsByLogit(adjusted);
  std::vector<double> weights(logits.size());
  if (row.temperature == 0) {
    weights[ids[0]] = 1;
    return weights;
  }

  for (size_t i = 0; i < weights.size(); ++i) {
    const double weight = std::exp((double{adjusted[i]} - adjusted[ids[0]]) / row.temperature);
    weights[i] = weight >= row.min_p ? weight : 0;
  }
  const bool has_top_k = row.top_k > 0 && row.top_k < std::ssize(ids);
  double total = KeepFrom(has_top_k ? adjusted[ids[row.top_k - 1]] : -INFINITY, adjusted, weights);
  if (row.top_p < 1) {
    size_t last = 0;
    double sum = weights[ids[0]];
    while (sum < row.top_p * total && last + 1 < ids.size()) sum += weights[ids[++last]];
    total = KeepFrom(adjusted[ids[last]], adjusted, weights);
  }
  for (double& weight : weights) weight /= total;
  return weights;
}

SampleResult Sample(std::span<const float> logits, const SampleRow& row,
                    std::span<const LogitAdjustment> adjustments, std::span<const uint32_t> masks) {
  SampleResult result;
  if (!AreUsable(logits)) return result;
  result.chosen.token = row.forced_token;
  if (row.forced_token == kNoToken) {
    const std::vector<double> chances = TokenChances(logits, row, adjustments, masks);
    double sum = 0;
    for (size_t i = 0; i < chances.size() && sum <= row.uniform; ++i) {
      sum += chances[i];
      if (chances[i] > 0) result.chosen.token = i;
    }
  }
  if (result.chosen.token == kNoToken || row.num_top_logprobs < 0) return result;

  const std::vector<double> logprobs = LogProbabilities(logits);
  result.chosen.logprob = logprobs[result.chosen.token];
  const std::vector<int> ids = IdsByLogit(logits);
  for (int i = 0; i < std::min<int>(row.num_top_logprobs, ids.size()); ++i) {
    result.top[i] = {ids[i], static_cast<float>(logprobs[ids[i]])};
  }
  return result;
}

}  // namespace nibble::reference
