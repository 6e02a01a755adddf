#include "tests/support/compare.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/reference/sampling.h"

namespace nibble::test {
namespace {

// What summing a vocabulary's weights in floats may lose, as a share of their total.
constexpr float kSampleRounding = 2e-5F;

testing::AssertionResult WrongSize(size_t got, size_t want) {
  return testing::AssertionFailure() << "got " << got << " elements, want " << want;
}

bool IsInInterval(int token, const std::vector<double>& chances, float uniform) {
  const double begin = std::accumulate(chances.begin(), chances.begin() + token, 0.0);
  return chances[token] > 0 && uniform >= begin - kSampleRounding &&
         uniform <= begin + chances[token] + kSampleRounding;
}

// Rounding may keep or drop the tokens at a filter's edge, which moves every interval.
bool CouldBeDrawn(int token, std::span<const float> logits, const SampleRow& row,
                  std::span<const LogitAdjustment> adjustments) {
  for (const float nudge : {0.F, -1.F, 1.F, -0.5F, 0.5F, -0.25F, 0.25F, -0.125F, 0.125F}) {
    SampleRow nudged = row;
    nudged.min_p = std::min(row.min_p * (1 - nudge * kSampleRounding), 1.F);
    if (row.top_p < 1) nudged.top_p += nudge * kSampleRounding;
    if (IsInInterval(token, reference::TokenChances(logits, nudged, adjustments), row.uniform)) {
      return true;
    }
  }
  return false;
}

bool IsSameLogprob(double got, double want) {
  return std::isinf(want) ? got == want : std::abs(got - want) <= 1e-4 + 1e-6 * std::abs(want);
}

}  // namespace

testing::AssertionResult AllClose(std::span<const float> got, std::span<const float> want,
                                  double tolerance) {
  if (got.size() != want.size()) return WrongSize(got.size(), want.size());
  double largest = 1;
  double worst_error = 0;
  size_t worst = 0;
  for (size_t i = 0; i < got.size() && !std::isnan(worst_error); ++i) {
    if (std::isfinite(want[i])) largest = std::max<double>(largest, std::abs(want[i]));
    const double error = got[i] == want[i] ? 0 : std::abs(double{got[i]} - want[i]);
    if (!(error <= worst_error)) {
      worst_error = error;
      worst = i;
    }
  }
  if (worst_error <= tolerance * largest) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "element " << worst << " of " << got.size() << " is " << got[worst] << ", want "
         << want[worst] << " within " << tolerance * largest;
}

testing::AssertionResult SameBits(std::span<const float> got, std::span<const float> want) {
  if (got.size() != want.size()) return WrongSize(got.size(), want.size());
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(got[i]) || std::bit_cast<uint32_t>(got[i]) != std::bit_cast<uint32_t>(want[i])) {
      return testing::AssertionFailure()
             << "element " << i << " of " << got.size() << " is " << got[i] << ", want " << want[i];
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult SameF16(std::span<const uint16_t> got, std::span<const uint16_t> want) {
  if (got.size() != want.size()) return WrongSize(got.size(), want.size());
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i]) continue;
    if (std::isnan(F16ToFloat(got[i])) && std::isnan(F16ToFloat(want[i]))) continue;
    return testing::AssertionFailure() << "element " << i << " of " << got.size() << " is "
                                       << F16ToFloat(got[i]) << ", want " << F16ToFloat(want[i]);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult IsAcceptableSample(const SampleResult& got, std::span<const float> logits,
                                            const SampleRow& row,
                                            std::span<const LogitAdjustment> adjustments) {
  const SampleResult want = reference::Sample(logits, row, adjustments);
  const int token = got.chosen.token;
  const bool is_drawn = want.chosen.token != kNoToken && row.forced_token == kNoToken;
  if (token != want.chosen.token && !(is_drawn && token >= 0 && token < std::ssize(logits) &&
                                      CouldBeDrawn(token, logits, row, adjustments))) {
    return testing::AssertionFailure() << "chose token " << token << ", want " << want.chosen.token;
  }
  if (token == kNoToken || row.num_top_logprobs < 0) return testing::AssertionSuccess();

  const float logprob = reference::LogProbabilities(logits)[token];
  if (!IsSameLogprob(got.chosen.logprob, logprob)) {
    return testing::AssertionFailure()
           << "log-probability " << got.chosen.logprob << ", want " << logprob;
  }
  for (int i = 0; i < std::min<int>(row.num_top_logprobs, logits.size()); ++i) {
    const TokenLogprob& entry = got.top[i];
    if (entry.token != want.top[i].token || !IsSameLogprob(entry.logprob, want.top[i].logprob) ||
        (entry.token == token && entry.logprob != got.chosen.logprob)) {
      return testing::AssertionFailure()
             << "top entry " << i << " is token " << entry.token << " at " << entry.logprob
             << ", want " << want.top[i].token << " at " << want.top[i].logprob;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace nibble::test
