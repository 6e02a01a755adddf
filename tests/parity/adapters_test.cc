// Served adapters against PEFT: alone, in one batch with others and the base, and taking turns.
#include <gtest/gtest.h>

#include <set>

#include "tests/parity/adapted_model.h"
#include "tests/parity/expanded_weights.h"
#include "tests/support/compare.h"

namespace nibble::parity {
namespace {

class AdapterParity : public testing::TestWithParam<AdaptedCase> {
 protected:
  // The trained adapter, the base model or the other adapter.
  struct Variant {
    std::shared_ptr<const ServedAdapter> adapter;
    std::vector<float> want;
    std::vector<float> alone;  // What it gave by itself.
  };

  const Target& target() const { return std::get<0>(GetParam()); }
  const std::vector<int32_t>& text() const { return model_->reference.tokens; }

  void SetUp() override {
    if (const auto reason = target().WhyNot()) GTEST_SKIP() << *reason;
    model_ = std::make_unique<AdaptedModel>(target(), std::get<1>(GetParam()));
    variants_ = {{model_->trained.served, model_->trained.logprobs},
                 {nullptr, model_->reference.logprobs},
                 {model_->other.served, model_->other.logprobs}};
    // As in layouts_test.cc, rounding moves single tokens of some of these models far.
    limit_ = {model_->limit.mean, 3 * model_->limit.largest};
  }

  Request Reading(const Variant& variant) const {
    return {.prompt = text(),
            .max_tokens = 0,
            .num_prompt_top_logprobs = 0,
            .adapter = variant.adapter};
  }

  Request Steering(const Variant& variant, int begin, int end) const {
    Request request = SteeredRequest(text(), begin, end);
    request.adapter = variant.adapter;
    return request;
  }

  // `got` is for the tokens from `begin` on.
  void ExpectAsAlone(const Variant& variant, const std::vector<float>& got, int begin,
                     int end) const {
    SCOPED_TRACE(variant.adapter ? variant.adapter->name : "base");
    if (target().is_cpu()) {
      EXPECT_TRUE(test::SameBits(got, std::span(variant.alone).subspan(begin - 1, end - begin)));
    } else {
      EXPECT_TRUE(
          IsWithin(Measure(got, std::span(variant.want).subspan(begin - 1, end - begin)), limit_));
    }
  }

  void CheckAlone() {
    Engine engine = StartEngine(model_->program, model_->options);
    for (Variant& variant : variants_) {
      variant.alone = RunAll(engine, {Reading(variant)})[0].prompt_logprobs;
      ASSERT_EQ(variant.alone.size(), variant.want.size());
      const Distance distance = Measure(variant.alone, variant.want);
      EXPECT_TRUE(IsWithin(distance, limit_));
      if (!variant.adapter) continue;
      Report(variant.adapter->name, distance);
      // The check would notice an adapter that was left out.
      EXPECT_GT(Measure(variant.want, model_->reference.logprobs).mean, 3 * kCoarseLimit.mean);
    }
  }

  // Without 8-bit activations, a few misplaced values could not hide in the mean.
  void CheckExpanded() const {
    SCOPED_TRACE("on expanded weights");
    // In PEFT itself, keys and values in fp16 move one token of llama_packed_gguf_k by 0.053.
    constexpr Distance kLimit{kFineLimit.mean / 2, 0.08};
    Engine engine = StartEngine(Expanded(model_->program), model_->options);
    for (const Variant& variant : {variants_.front(), variants_.back()}) {
      const Outcome outcome = RunAll(engine, {Reading(variant)})[0];
      EXPECT_TRUE(IsWithin(Measure(outcome.prompt_logprobs, variant.want), kLimit));
    }
  }

  // Every variant decodes from one prompt, while a fourth request is read in chunks among them.
  void CheckTogether(int num_slots) const {
    SCOPED_TRACE("together, with slots: " + std::to_string(num_slots));
    constexpr int kBegin = 70;
    constexpr int kEnd = 170;
    BackendOptions options = model_->options;
    options.threads = 2;
    options.max_step_tokens = 56;
    options.max_adapters = num_slots;
    size_t most_variants = 0;
    Engine engine = StartTappedEngine(model_->program, options, [&](StepPlan& plan) {
      const std::set<int32_t> slots(plan.adapters.begin(), plan.adapters.end());
      most_variants = std::max(most_variants, slots.size());
    });
    std::vector<Request> requests;
    requests.reserve(variants_.size() + 1);
    for (const Variant& variant : variants_) requests.push_back(Steering(variant, kBegin, kEnd));
    requests.push_back(Reading(variants_[0]));
    const std::vector<Outcome> outcomes = RunAll(engine, requests);
    for (size_t i = 0; i < variants_.size(); ++i) {
      EXPECT_EQ(outcomes[i].num_cached_tokens, 0);
      ExpectAsAlone(variants_[i], outcomes[i].logprobs, kBegin, kEnd);
    }
    ExpectAsAlone(variants_[0], outcomes.back().prompt_logprobs, 1, text().size());
    EXPECT_EQ(most_variants, num_slots + 1);

    // Pages outlive the slot that made them.
    const Outcome warm = RunAll(engine, {requests[0]})[0];
    EXPECT_EQ(warm.num_cached_tokens, 64);
    ExpectAsAlone(variants_[0], warm.logprobs, kBegin, kEnd);
  }

  std::unique_ptr<AdaptedModel> model_;
  std::vector<Variant> variants_;
  Distance limit_;
};

TEST_P(AdapterParity, MatchesPeft) {
  ASSERT_NO_FATAL_FAILURE(CheckAlone());
  if (target().is_cpu() && std::get<1>(GetParam()).quantized()) CheckExpanded();
  CheckTogether(2);
  // In one slot each adapter overwrites the other, which has other ranks and other sites.
  if (!target().is_cpu() || !std::get<1>(GetParam()).quantized()) CheckTogether(1);
}

INSTANTIATE_TEST_SUITE_P(, AdapterParity,
                         testing::Combine(testing::ValuesIn(AllTargets()),
                                          testing::ValuesIn(AllAdaptedModels())),
                         AdaptedCaseName);

}  // namespace
}  // namespace nibble::parity
