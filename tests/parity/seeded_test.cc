// Every served architecture and weight format against transformers, however the engine cuts the
// work up, on small models whose weights come from a seed.
#include <gtest/gtest.h>

#include <cmath>
#include <tuple>
#include <utility>

#include "tests/parity/harness.h"
#include "tests/parity/seeded_model.h"
#include "tests/support/compare.h"

namespace nibble::parity {
namespace {

std::vector<SeededCase> AllSeededCases() {
  return {{"llama3", "none"},
          {"llama3", "int4"},
          {"smollm2", "none"},
          {"smollm2", "int8"},
          {"smollm2", "int4"},
          {"llama2_odd_widths", "none"},
          {"llama2_odd_widths", "int4"},
          {"mistral", "none"},
          {"mistral", "int4"},
          {"qwen2", "none"},
          {"qwen2", "int8"},
          {"qwen3", "none"},
          {"qwen3", "int4"},
          {"qwen2_yarn", "none"},
          {"phi3_short", "none"},
          {"phi3_long", "int4"},
          {"phi4_mini", "none"},
          {"phi4_mini", "int4"},
          {"gemma3", "none"},
          {"gemma3", "int4"},
          {"gemma3_wrapped", "none"},
          {"gemma3_wrapped_modules", "none"},
          {"llama3_packed_zero_points", "none"},
          {"qwen3_packed_symmetric", "none"},
          {"qwen2_packed_channels", "none"},
          {"qwen3_packed_awq", "none"},
          {"qwen2_packed_gptq", "none"}};
}

class SeededParity : public testing::TestWithParam<std::tuple<Target, SeededCase>> {
 protected:
  const Target& target() const { return std::get<0>(GetParam()); }
  const std::vector<int32_t>& text() const { return model_->reference.tokens; }

  void SetUp() override {
    if (const auto reason = target().WhyNot()) GTEST_SKIP() << *reason;
    model_ = std::make_unique<SeededModel>(target(), std::get<1>(GetParam()));
  }

  // `got` is for the tokens from `begin` on. On the CPU it must equal the first reading's bits.
  void ExpectLogprobs(const std::vector<float>& got, size_t begin, size_t end) const {
    if (target().is_cpu()) {
      EXPECT_TRUE(test::SameBits(got, std::span(first_reading_).subspan(begin - 1, end - begin)));
    } else {
      const auto want = std::span(model_->reference.logprobs).subspan(begin - 1, end - begin);
      EXPECT_TRUE(IsWithin(Measure(got, want), model_->limit));
    }
  }

  void ExpectSteered(const Outcome& outcome, int begin, int end) const {
    EXPECT_EQ(outcome.tokens, std::vector(text().begin() + begin, text().begin() + end));
    ExpectLogprobs(outcome.logprobs, begin, end);
  }

  void CheckPrompt(Engine& engine) {
    first_reading_ = Score(engine, text());
    ASSERT_EQ(first_reading_.size(), text().size() - 1);
    const Distance distance = Measure(first_reading_, model_->reference.logprobs);
    Report("prompt", distance);
    EXPECT_TRUE(IsWithin(distance, model_->limit));
  }

  // Greedy tokens need not be known on the host, so this is also the test of overlapped steps.
  void CheckGreedy(Engine& engine) const {
    SCOPED_TRACE("greedy");
    const Reference& reference = model_->reference;
    std::vector<int32_t> tokens(text().begin(), text().begin() + reference.greedy_prompt_length);
    const int count = reference.greedy_tokens.size();
    const Outcome outcome =
        RunAll(engine, {{.prompt = tokens, .max_tokens = count, .num_top_logprobs = 0}})[0];
    ASSERT_EQ(std::ssize(outcome.tokens), count);
    int same = 0;
    while (same < count && outcome.tokens[same] == reference.greedy_tokens[same]) ++same;
    if (same < count) {
      EXPECT_LE(reference.greedy_margins[same], model_->limit.largest)
          << "token " << same << " differs, and not for a near tie";
    }

    tokens.insert(tokens.end(), outcome.tokens.begin(), outcome.tokens.end());
    const std::vector<float> reread = Score(engine, tokens);
    EXPECT_TRUE(IsWithin(Measure(outcome.logprobs, std::span(reread).last(count)),
                         target().is_cpu() ? Distance{0, 0} : model_->limit));
  }

  void CheckWarmPrefix(Engine& engine) const {
    SCOPED_TRACE("cold, then with a warm prefix");
    Request request = SteeredRequest(text(), 230, 270);
    request.cache_salt = "warm";
    const Outcome cold = RunAll(engine, {request})[0];
    EXPECT_EQ(cold.num_cached_tokens, 0);
    ExpectSteered(cold, 230, 270);
    const Outcome warm = RunAll(engine, {request})[0];
    EXPECT_EQ(warm.num_cached_tokens, 229 / engine.info().page_size * engine.info().page_size);
    ExpectSteered(warm, 230, 270);
  }

  void CheckChunksAmongDecodes() const {
    SCOPED_TRACE("in chunks, among decodes");
    BackendOptions options = model_->options;
    options.threads = 2;
    options.max_step_tokens = 56;
    Engine engine = StartEngine(model_->program, options);
    const Request read{.prompt = text(), .max_tokens = 0, .num_prompt_top_logprobs = 0};
    const std::vector<Outcome> outcomes = RunAll(engine, {SteeredRequest(text(), 50, 80), read});
    ExpectSteered(outcomes[0], 50, 80);
    ExpectLogprobs(outcomes[1].prompt_logprobs, 1, text().size());
  }

  // Four short prompts fit the cache, but not what they grow to.
  void CheckPreemption() const {
    SCOPED_TRACE("under preemption");
    BackendOptions options = model_->options;
    options.max_context = 192;
    options.kv_cache_tokens = 256;
    Engine engine = StartEngine(model_->program, options);
    constexpr int kEnd = 140;
    std::vector<Request> requests;
    for (const int begin : {9, 12, 15, 18}) {
      requests.push_back(SteeredRequest(text(), begin, kEnd));
      requests.back().cache_salt = std::to_string(begin);
    }
    const std::vector<Outcome> outcomes = RunAll(engine, requests);
    EXPECT_GT(engine.stats().counters.preemptions, 0);
    for (size_t i = 0; i < requests.size(); ++i) {
      ExpectSteered(outcomes[i], requests[i].prompt.size(), kEnd);
    }
  }

  std::unique_ptr<SeededModel> model_;
  std::vector<float> first_reading_;
};

TEST_P(SeededParity, MatchesTransformers) {
  {
    Engine engine = StartEngine(model_->program, model_->options);
    ASSERT_NO_FATAL_FAILURE(CheckPrompt(engine));
    CheckGreedy(engine);
    CheckWarmPrefix(engine);
  }
  CheckChunksAmongDecodes();
  CheckPreemption();
}

INSTANTIATE_TEST_SUITE_P(, SeededParity,
                         testing::Combine(testing::ValuesIn(AllTargets()),
                                          testing::ValuesIn(AllSeededCases())),
                         [](const auto& info) {
                           return std::get<0>(info.param).name + "_" +
                                  testing::PrintToString(std::get<1>(info.param));
                         });

// Gives each of two sequences that decode side by side the other's first page.
void SwapFirstPages(StepPlan& plan) {
  if (plan.chunks.size() != 2 || plan.tokens.size() != 2) return;
  std::swap(plan.page_tables[0][plan.chunks[0].first_table_entry],
            plan.page_tables[0][plan.chunks[1].first_table_entry]);
}

// The check is only worth what it can catch: each of these faults must exceed the loosest limit.
class PlantedFault : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
  }

  static void ExpectCaught(const Distance& distance) {
    Report("with the fault", distance);
    EXPECT_TRUE(std::isfinite(distance.mean));
    EXPECT_FALSE(IsWithin(distance, kCoarseLimit));
  }

  static void ExpectCaught(const std::string& name, const std::string& config_changes) {
    const SeededModel model(GetParam(), {name, "none"}, config_changes);
    Engine engine = StartEngine(model.program, model.options);
    ExpectCaught(Measure(Score(engine, model.reference.tokens), model.reference.logprobs));
  }
};

TEST_P(PlantedFault, WrongRotaryBaseIsCaught) {
  ExpectCaught("llama3", R"({"rope_theta": 400000})");
}

TEST_P(PlantedFault, WindowOffByOneIsCaught) {
  ExpectCaught("mistral", R"({"sliding_window": 71})");
  ExpectCaught("mistral", R"({"sliding_window": 73})");
}

TEST_P(PlantedFault, WrongGemmaSettingsAreCaught) {
  ExpectCaught("gemma3", R"({"rope_local_base_freq": 1000000})");
  ExpectCaught("gemma3", R"({"rope_scaling": null})");
  ExpectCaught("gemma3_wrapped", R"({"text_config": {"query_pre_attn_scalar": 128}})");
}

TEST_P(PlantedFault, WrongAttentionFactorIsCaught) {
  ExpectCaught("phi4_mini", R"({"rope_scaling": {"attention_factor": 1}})");
}

TEST_P(PlantedFault, SwappedPagesAreCaught) {
  const SeededModel model(GetParam(), {"smollm2", "none"});
  Engine engine = StartTappedEngine(model.program, model.options, SwapFirstPages);
  const std::vector<int32_t>& text = model.reference.tokens;
  const std::vector<int32_t> reversed(text.rbegin(), text.rend());
  const Outcome outcome =
      RunAll(engine, {SteeredRequest(reversed, 100, 320), SteeredRequest(text, 100, 200)})[1];
  ExpectCaught(Measure(outcome.logprobs, std::span(model.reference.logprobs).subspan(99, 100)));
}

INSTANTIATE_TEST_SUITE_P(, PlantedFault, testing::ValuesIn(AllTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::parity
