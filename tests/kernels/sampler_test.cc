#include "kernels/cpu/sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/reference/sampling.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

class SamplerTest : public KernelTest {
 protected:
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_.Int(0, static_cast<int>(choices.size()))];
  }

  // Bf16 values have many ties, and sorted ones keep raising the bar of a selection.
  std::vector<float> RandomLogits(int size) {
    std::vector<float> logits =
        random_.Normals(size, OneOf({0.F, 0.5F, 4.F, 50.F}), OneOf({DType::kF32, DType::kBF16}));
    if (random_.Int(0, 4) == 0) std::sort(logits.begin(), logits.end());
    for (int i = OneOf({0, 0, size}); i > 0; --i) logits[random_.Int(0, size)] = -INFINITY;
    return logits;
  }

  SampleRow RandomRow(int size) {
    return {.temperature = OneOf({0.F, 1e-44F, 1e-3F, 0.7F, 1.F, 2.F, 1e38F}),
            .min_p = OneOf({0.F, 0.F, 0.F, 0.05F, 0.9F}),
            .top_p = OneOf({1.F, 1.F, 0.999F, 0.9F, 0.3F, 1e-9F}),
            .top_k = OneOf({0, 0, 0, 1, 2, 50, size - 1, size, size + 1}),
            .uniform = OneOf({random_.Uniform(), random_.Uniform(), 0.F, 1 - FLT_EPSILON / 2}),
            .forced_token = OneOf({kNoToken, kNoToken, kNoToken, random_.Int(0, size)}),
            .num_top_logprobs = OneOf({-1, -1, 0, 1, kMaxTopLogprobs})};
  }

  std::vector<LogitAdjustment> RandomAdjustments(int size) {
    const std::vector<int32_t> tokens = random_.Permutation(size);
    std::vector<LogitAdjustment> adjustments(OneOf({0, 1, size / 2}));
    for (size_t i = 0; i < adjustments.size(); ++i) {
      adjustments[i] = {tokens[i], OneOf({1.F, 1.3F, 0.5F}), OneOf({0.F, 3.F, -3.F, -INFINITY})};
    }
    return adjustments;
  }

  int32_t Choose(const std::vector<float>& logits, SampleRow row,
                 const std::vector<LogitAdjustment>& adjustments = {}) {
    row.adjustments_end = static_cast<int32_t>(adjustments.size());
    cpu::Sampler sampler(kernels_, static_cast<int>(logits.size()));
    return sampler.Sample(logits.data(), row, adjustments).chosen.token;
  }
};
NIBBLE_KERNEL_SUITE(SamplerTest);

TEST_P(SamplerTest, AgreesWithTheOracleOnRandomRequests) {
  for (const int size : {1, 2, 7, 8, 9, 255, 256, 257, 1000, 49157}) {
    cpu::Sampler sampler(kernels_, size);
    for (int trial = 0; trial < (size > 1000 ? 4 : 100); ++trial) {
      const std::vector<float> logits = RandomLogits(size);
      const std::vector<LogitAdjustment> adjustments = RandomAdjustments(size);
      SampleRow row = RandomRow(size);
      row.adjustments_end = static_cast<int32_t>(adjustments.size());
      row.adjustments_begin = row.adjustments_end / 3;
      const SampleResult result = sampler.Sample(logits.data(), row, adjustments);
      ASSERT_TRUE(IsAcceptableSample(result, logits, row, adjustments))
          << "size " << size << ", trial " << trial;
    }
  }
}

TEST_P(SamplerTest, AMaskActsAsIfItsGapsWereForbidden) {
  for (const int size : {1, 31, 32, 33, 257, 1000}) {
    cpu::Sampler sampler(kernels_, size);
    for (int trial = 0; trial < 50; ++trial) {
      const std::vector<float> logits = RandomLogits(size);
      const float share = OneOf({0.F, 0.02F, 0.5F, 0.99F});
      std::vector<uint32_t> masks(3 + MaskWords(size), ~0U);
      std::vector<LogitAdjustment> gaps;
      for (int token = 0; token < size; ++token) {
        if (random_.Uniform() < share) continue;
        masks[3 + token / 32] &= ~MaskBit(token);
        gaps.push_back({token, 1, -INFINITY});
      }
      SampleRow forbidding = RandomRow(size);
      SampleRow masked = forbidding;
      forbidding.adjustments_end = static_cast<int32_t>(gaps.size());
      masked.mask_begin = 3;
      for (const SampleResult& result : {sampler.Sample(logits.data(), masked, {}, masks),
                                         reference::Sample(logits, masked, {}, masks)}) {
        ASSERT_TRUE(IsAcceptableSample(result, logits, forbidding, gaps))
            << "size " << size << ", trial " << trial;
      }
    }
  }
}

TEST_P(SamplerTest, GivesNoTokenWhenALogitIsUnusable) {
  for (const float bad : {NAN, INFINITY}) {
    for (const int token : {0, 9, 18}) {
      std::vector<float> logits = random_.Normals(19);
      logits[token] = bad;
      EXPECT_EQ(Choose(logits, {}), kNoToken);
      EXPECT_EQ(Choose(logits, {.temperature = 1}, {{token, 1, -INFINITY}}), kNoToken);
      EXPECT_EQ(Choose(logits, {.forced_token = 1}), kNoToken);
    }
  }
  EXPECT_EQ(Choose({1, -INFINITY}, {.temperature = 1}, {{0, 1, -INFINITY}}), kNoToken);
}

TEST_P(SamplerTest, HoldsAdjustedLogitsBelowInfinity) {
  EXPECT_EQ(Choose({9, 5, 1}, {.temperature = 1}, {{1, 1e-44F, FLT_MAX}}), 1);
  EXPECT_EQ(Choose({1, 5}, {.temperature = 1}, {{1, 1e-44F, -INFINITY}}), 0);
}

}  // namespace
}  // namespace nibble::test
