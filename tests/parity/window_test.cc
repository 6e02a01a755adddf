// Gemma's two cache groups: the local layers give their pages back, and a cached prefix gives the
// answers of a cold one whichever group has lost pages of it.
#include <gtest/gtest.h>

#include <set>

#include "tests/parity/seeded_model.h"
#include "tests/support/compare.h"

namespace nibble::parity {
namespace {

class TwoCacheGroups : public testing::TestWithParam<Target> {
 protected:
  static constexpr int kWindow = 40;

  void SetUp() override {
    if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
    model_ = std::make_unique<SeededModel>(GetParam(), SeededCase{"gemma3", "none"});
    ASSERT_EQ(model_->program.cache_windows, (std::vector{kWindow, 0}));
  }

  // Generates the text's tokens [begin, end), and holds them to transformers.
  Outcome Generate(Engine& engine, int begin, int end, const std::string& salt = "") const {
    Request request = SteeredRequest(model_->reference.tokens, begin, end);
    request.cache_salt = salt;
    Outcome outcome = RunAll(engine, {request})[0];
    const auto want = std::span(model_->reference.logprobs).subspan(begin - 1, end - begin);
    EXPECT_TRUE(IsWithin(Measure(outcome.logprobs, want), model_->limit));
    return outcome;
  }

  void ExpectLikeCold(const Outcome& warm, int begin, int end) const {
    if (!GetParam().is_cpu()) return;  // A GPU's last bits depend on the rows in a step.
    Engine engine = StartEngine(model_->program, model_->options);
    EXPECT_TRUE(test::SameBits(warm.logprobs, Generate(engine, begin, end).logprobs));
  }

  std::unique_ptr<SeededModel> model_;
};

TEST_P(TwoCacheGroups, LocalLayersReuseAWindowOfPages) {
  std::set<int32_t> pages[2];
  const auto note_pages = [&pages](const StepPlan& plan) {
    for (const int group : {0, 1}) {
      pages[group].insert(plan.page_tables[group].begin(), plan.page_tables[group].end());
      pages[group].erase(kNoPage);
    }
  };
  // With prefix caching, a released page is not taken again while a free one is left.
  Engine engine = StartTappedEngine(model_->program, model_->options, note_pages,
                                    {.prefix_caching = false, .speculation = false});
  Generate(engine, 10, 320);
  const int page_size = engine.info().page_size;
  EXPECT_EQ(std::ssize(pages[0]), (kWindow + page_size - 1) / page_size + 1);
  EXPECT_EQ(std::ssize(pages[1]), 320 / page_size);
}

TEST_P(TwoCacheGroups, APrefixMayEndFarBehindTheWindow) {
  Engine engine = StartEngine(model_->program, model_->options);
  Generate(engine, 280, 320);
  const int page_size = engine.info().page_size;
  for (const int begin : {65, 128, 200}) {
    const Outcome warm = Generate(engine, begin, begin + 40);
    EXPECT_EQ(warm.num_cached_tokens, (begin - 1) / page_size * page_size);
    ExpectLikeCold(warm, begin, begin + 40);
  }
}

TEST_P(TwoCacheGroups, AHitIsCutToWhatTheLocalLayersStillHold) {
  BackendOptions options = model_->options;
  options.kv_cache_tokens = 384;
  Engine engine = StartEngine(model_->program, options);
  Generate(engine, 280, 300);
  // This evicts the end of the first text from the global layers, but its middle from the local.
  Generate(engine, 120, 150, "another user");
  const Outcome warm = Generate(engine, 200, 240);
  EXPECT_GT(warm.num_cached_tokens, 0);
  EXPECT_LT(warm.num_cached_tokens, 192);
  ExpectLikeCold(warm, 200, 240);
}

INSTANTIATE_TEST_SUITE_P(, TwoCacheGroups, testing::ValuesIn(AllTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::parity
