// When guesses are made, and when they are not. The property test shows that they change no result.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/scheduler/drafter.h"
#include "tests/engine/simulation.h"

namespace nibble::test {
namespace {

SchedulerConfig CostedConfig(double seconds_per_token, bool overlaps) {
  BackendInfo info = FakeInfo();
  info.max_logit_rows = 64;
  info.overlaps_host = overlaps;
  info.cost.seconds_per_step = 1;
  info.cost.seconds_per_token = seconds_per_token;
  return {info, {0}};
}

Request RepetitiveRequest() {
  Request request = MakeRequest(5, 200);
  request.sampling.logit_bias[3] = 100;
  return request;
}

std::vector<int32_t> GuessedTokens(const Drafter& drafter, const std::vector<int32_t>& text,
                                   float min_chance) {
  std::vector<int32_t> tokens;
  for (const Guess& guess : drafter.Propose(text, 5, min_chance)) tokens.push_back(guess.token);
  return tokens;
}

TEST(Drafter, ContinuesAnEarlierPassageOrACycle) {
  const std::vector<int32_t> passage = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3};
  EXPECT_EQ(GuessedTokens(Drafter(passage, 100), passage, 0), (std::vector{4, 5, 6, 7, 8}));
  const std::vector<int32_t> cycle = {9, 1, 2, 1, 2, 1};
  EXPECT_EQ(GuessedTokens(Drafter(cycle, 100), cycle, 0), (std::vector{2, 1, 2, 1, 2}));
  const std::vector<int32_t> fresh = {1, 2, 3, 4, 2, 3};
  EXPECT_TRUE(GuessedTokens(Drafter(fresh, 100), fresh, 0).empty());
}

TEST(Drafter, TrustGrowsWhileCopyingAndFallsWithMisses) {
  std::vector<int32_t> text(100);
  std::iota(text.begin(), text.end(), 0);
  Drafter drafter(text, 1000);
  const auto append = [&](int32_t token) {
    text.push_back(token);
    drafter.Advance(text);
  };
  for (int32_t token = 0; token < 40; ++token) append(token);
  EXPECT_EQ(GuessedTokens(drafter, text, 0.8F), (std::vector{40, 41, 42, 43, 44}));
  for (int32_t surprise = 1000; surprise < 1010; ++surprise) {
    for (const int32_t token : {surprise, 50, 51, 52}) append(token);
  }
  EXPECT_FALSE(GuessedTokens(drafter, text, 0).empty());
  EXPECT_TRUE(GuessedTokens(drafter, text, 0.25F).empty());
}

TEST(Speculation, RepeatingTextTakesFarFewerSteps) {
  for (const bool overlaps : {false, true}) {
    Simulation simulation(CostedConfig(0.01, overlaps));
    simulation.Add(RepetitiveRequest());
    simulation.RunAll();
    EXPECT_LT(simulation.counters().steps, 40);
    EXPECT_EQ(simulation.counters().accepted_draft_tokens, 200 - simulation.counters().steps);
    simulation.ExpectPlainResults();
  }
}

TEST(Speculation, RandomTextKeepsItsOverlap) {
  Simulation simulation(CostedConfig(0.01, true));
  Request request = MakeRequest(5, 250);
  request.sampling.temperature = 100;
  simulation.Add(request);
  simulation.RunAll();
  EXPECT_GE(simulation.backend().num_overlapped_steps, 245);
}

int64_t DraftTokensOfABatch(const SchedulerConfig& config) {
  Simulation simulation(config);
  for (int i = 0; i < 8; ++i) simulation.Add(MakeRequest(5, 100, i));
  simulation.RunAll();
  return simulation.counters().draft_tokens;
}

TEST(Speculation, BacksOffWhenARowCostsNearlyWhatItSaves) {
  EXPECT_GT(DraftTokensOfABatch(CostedConfig(0.01, false)), 200);
  EXPECT_LT(DraftTokensOfABatch(CostedConfig(10, false)), 10);
}

TEST(Speculation, CountsWhatARowsLogitsCost) {
  SchedulerConfig config = CostedConfig(0.01, false);
  config.backend.cost.seconds_per_logit_row = 10;
  EXPECT_LT(DraftTokensOfABatch(config), 10);
}

TEST(Speculation, DraftsAreAsLongAsTheBackEndAllows) {
  SchedulerConfig config = CostedConfig(0.01, false);
  config.backend.max_draft_tokens = 15;
  Simulation simulation(config);
  simulation.Add(RepetitiveRequest());
  simulation.RunAll();
  const EngineCounters& counters = simulation.counters();
  EXPECT_GT(counters.draft_tokens, 7 * counters.drafts);
  EXPECT_LE(counters.draft_tokens, 15 * counters.drafts);
  simulation.ExpectPlainResults();
}

TEST(Speculation, CanBeTurnedOff) {
  SchedulerConfig config = CostedConfig(0.01, false);
  config.speculation = false;
  EXPECT_EQ(DraftTokensOfABatch(config), 0);
}

}  // namespace
}  // namespace nibble::test
