#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace nibble::cpu {
namespace {

// Weights are summed in floats within a stretch, and in doubles across them.
constexpr int kStretchTokens = 256;

}  // namespace

Sampler::Sampler(const KernelTable& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      adjusted_(MapArray<float>(vocab_size)),
      weights_(MapArray<float>(vocab_size)),
      candidates_(MapArray<Candidate>(vocab_size)),
      running_sums_(DivideUp(vocab_size, kStretchTokens)) {}

SampleResult Sampler::Sample(const float* logits, const SampleRow& row,
                             std::span<const LogitAdjustment> adjustments,
                             std::span<const uint32_t> masks) {
  SampleResult result;
  const float largest = kernels_.largest(logits, vocab_size_);
  if (!std::isfinite(largest)) return result;

  if (row.forced_token != kNoToken) {
    result.chosen.token = row.forced_token;
  } else if (const int count = row.adjustments_end - row.adjustments_begin;
             count > 0 || row.mask_begin != kNoMask) {
    const float* adjusted = Adjust(logits, adjustments.subspan(row.adjustments_begin, count));
    if (row.mask_begin != kNoMask) Forbid(&masks[row.mask_begin]);
    result.chosen.token = Choose(adjusted, kernels_.largest(adjusted, vocab_size_), row);
  } else {
    result.chosen.token = Choose(logits, largest, row);
  }
  if (result.chosen.token != kNoToken && row.num_top_logprobs >= 0) {
    Score(logits, largest, std::min(row.num_top_logprobs, vocab_size_), result);
  }
  return result;
}

const float* Sampler::Adjust(const float* logits, std::span<const LogitAdjustment> adjustments) {
  std::copy_n(logits, vocab_size_, adjusted_.get());
  for (const LogitAdjustment& adjustment : adjustments) {
    float& logit = adjusted_[adjustment.token];
    logit = logit > 0 ? std::min(logit / adjustment.penalty, FLT_MAX) : logit * adjustment.penalty;
    logit = std::min(logit + adjustment.bias, FLT_MAX);
  }
  return adjusted_.get();
}

void Sampler::Forbid(const uint32_t* mask) {
  for (int begin = 0; begin < vocab_size_; begin += 32) {
    const uint32_t word = mask[begin / 32];
    const int count = std::min(32, vocab_size_ - begin);
    if (word == 0) {
      std::fill_n(&adjusted_[begin], count, -INFINITY);
      continue;
    }
    for (uint32_t left = ~word; std::countr_zero(left) < count; left &= left - 1) {
      adjusted_[begin + std::countr_zero(left)] = -INFINITY;
    }
  }
}

int32_t Sampler::Choose(const float* logits, float largest, const SampleRow& row) {
  if (!std::isfinite(largest)) return kNoToken;
  if (row.temperature == 0) return kernels_.find_at_least(logits, 0, vocab_size_, largest);

  // A scale of 0 or infinity would turn some weight into NaN.
  const double scale = std::clamp<double>(std::numbers::log2e / row.temperature, FLT_MIN, FLT_MAX);
  LogitWeighting weighting = {largest, static_cast<float>(scale), -INFINITY, row.min_p};
  if (row.top_k > 0 && row.top_k < vocab_size_) {
    weighting.min_logit = Likeliest(logits, row.top_k).back().logit;
  }
  double total = Weigh(logits, weighting);
  if (!(total > 0)) return kNoToken;
  if (row.top_p < 1) {
    weighting.min_logit = SmallestLogitOfNucleus(logits, total, row.top_p);
    total = Weigh(logits, weighting);
  }
  return TokenAt(row.uniform * total);
}

void Sampler::Score(const float* logits, float largest, int num_top, SampleResult& result) {
  const double log_total =
      std::log(Weigh(logits, {largest, std::numbers::log2e_v<float>, -INFINITY, 0}));
  const auto scored = [&](int32_t token) {
    return TokenLogprob{token, static_cast<float>(double{logits[token]} - largest - log_total)};
  };
  result.chosen = scored(result.chosen.token);
  if (num_top == 0) return;
  const std::span<Candidate> top = Likeliest(logits, num_top);
  std::sort(top.begin(), top.end());
  for (int i = 0; i < num_top; ++i) result.top[i] = scored(top[i].token);
}

std::span<Sampler::Candidate> Sampler::Likeliest(const float* logits, int count) {
  Candidate* kept = candidates_.get();
  int num_kept = 0;
  float threshold = -INFINITY;
  for (int token = 0; token < vocab_size_;
       token = kernels_.find_at_least(logits, token + 1, vocab_size_, threshold)) {
    kept[num_kept++] = {logits[token], token};
    if (num_kept < 2 * count) continue;
    // Halving the candidates raises the bar, which ever fewer of the remaining logits pass.
    std::nth_element(kept, kept + count - 1, kept + num_kept);
    num_kept = count;
    threshold = std::nextafter(kept[count - 1].logit, INFINITY);
  }
  std::nth_element(kept, kept + count - 1, kept + num_kept);
  return {kept, static_cast<size_t>(count)};
}

double Sampler::Weigh(const float* logits, const LogitWeighting& weighting) {
  double total = 0;
  for (int begin = 0; begin < vocab_size_; begin += kStretchTokens) {
    const int count = std::min(kStretchTokens, vocab_size_ - begin);
    total += kernels_.weigh(weighting, logits + begin, count, &weights_[begin]);
    running_sums_[begin / kStretchTokens] = total;
  }
  return total;
}

float Sampler::SmallestLogitOfNucleus(const float* logits, double total, float top_p) {
  // All the weights below this bound together are less than half of what top_p drops.
  const auto bound = static_cast<float>((1 - top_p) * total / (2.0 * vocab_size_));
  Candidate* begin = candidates_.get();
  Candidate* end = begin;
  const auto next_from = [&](int token) {
    return kernels_.find_at_least(weights_.get(), token, vocab_size_, bound);
  };
  for (int token = next_from(0); token < vocab_size_; token = next_from(token + 1)) {
    *end++ = {logits[token], token};
  }
  double missing = top_p * total;
  while (end - begin > 1) {
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    double sum = 0;
    for (const Candidate* c = begin; c < middle; ++c) sum += weights_[c->token];
    if (sum >= missing) {
      end = middle;
    } else {
      missing -= sum;
      begin = middle;
    }
  }
  return begin->logit;
}

int32_t Sampler::TokenAt(double running_sum) const {
  const auto stretch = std::upper_bound(running_sums_.begin(), running_sums_.end(), running_sum);
  double sum = stretch == running_sums_.begin() ? 0 : stretch[-1];
  const int begin = static_cast<int>(stretch - running_sums_.begin()) * kStretchTokens;
  const int end = std::min(begin + kStretchTokens, vocab_size_);
  // Should rounding leave this sum short of the stretch's, its last kept token is the one.
  int32_t chosen = kNoToken;
  for (int token = begin; token < end && sum <= running_sum; ++token) {
    sum += weights_[token];
    if (weights_[token] > 0) chosen = token;
  }
  return chosen;
}

}  // namespace nibble::cpu
