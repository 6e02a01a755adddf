// Whatever the limits and whatever else runs, a request gets what it would get alone.
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "tests/engine/simulation.h"

namespace nibble::test {
namespace {

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int Between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool OneIn(int n) { return Between(1, n) == 1; }

 private:
  std::mt19937 random_;
};

SchedulerConfig RandomConfig(Dice& dice, bool overlaps) {
  BackendInfo info{.page_size = dice.Between(1, 8),
                   .max_context = dice.Between(8, 80),
                   .max_sequences = dice.Between(1, 8),
                   .max_step_tokens = dice.Between(1, 40),
                   .overlaps_host = overlaps};
  info.num_pages =
      (info.max_context * dice.Between(2, 5) / 2 + info.page_size - 1) / info.page_size;
  info.max_logit_rows = info.max_sequences + dice.Between(0, 16);
  info.cost.seconds_per_step = 100;
  info.cost.seconds_per_token = 1;
  info.cost.seconds_per_pair = 0.01;
  info.cost.budget_seconds = dice.Between(1, 30);
  info.max_adapters = dice.OneIn(3) ? 0 : dice.Between(1, 3);
  const int window = dice.Between(1, 20);
  const std::vector<std::vector<int>> windows = {{0}, {window}, {window, 0}, {window, 2 * window}};
  return {info, windows[dice.Between(0, 3)], !dice.OneIn(5), !dice.OneIn(5)};
}

// Now and then its mask is too late for the step.
std::shared_ptr<const Grammar> SometimesSlowGrammar(size_t slow_position) {
  auto grammar = std::make_shared<FakeGrammar>();
  grammar->on_mask = [slow_position](std::span<const int32_t> output) {
    if (output.size() == slow_position) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  };
  return grammar;
}

// Prompts branch off a few common texts. Penalties are sums of powers of two, so that the order in
// which they are added does not matter.
Request RandomRequest(Dice& dice, const BackendInfo& info) {
  const int max_context = info.max_context;
  const int length = dice.OneIn(10) ? max_context : dice.Between(1, max_context * 2 / 3);
  Request request =
      MakeRequest(length, dice.OneIn(8) ? 0 : dice.Between(1, 60), dice.Between(0, 2));
  if (dice.OneIn(2)) request.prompt[dice.Between(0, length - 1)] = dice.Between(0, 9);
  if (dice.OneIn(3)) request.stop_tokens = {dice.Between(0, 9), dice.Between(0, 9)};
  if (dice.OneIn(2)) request.min_tokens = dice.Between(1, 30);
  if (dice.OneIn(8)) request.num_top_logprobs = -1;
  if (dice.OneIn(5)) request.num_prompt_top_logprobs = 0;
  if (dice.OneIn(5)) request.cache_salt = "salt";
  if (dice.OneIn(4)) request.priority = dice.Between(-1, 1);
  if (info.max_adapters > 0 && !dice.OneIn(3)) request.adapter = FakeAdapter(dice.Between(1, 4));
  SamplingParams& params = request.sampling;
  if (dice.OneIn(2)) params = {.temperature = 0.25F, .seed = 7, .choice = dice.Between(0, 2)};
  if (dice.OneIn(4)) params.presence_penalty = 0.125F;
  if (dice.OneIn(4)) params.frequency_penalty = 0.03125F;
  if (dice.OneIn(4)) params.repetition_penalty = 1.25F;
  if (dice.OneIn(4)) params.logit_bias[dice.Between(0, 9)] = 0.25F;
  if (!request.stop_tokens.empty() && dice.OneIn(2)) {
    request.grammar = SometimesSlowGrammar(dice.Between(0, 5));
  }
  return request;
}

void RunRandomTraffic(Dice& dice, Simulation& simulation, const BackendInfo& info) {
  for (int i = 0; i < 24; ++i) {
    const int number = simulation.Add(RandomRequest(dice, info));
    if (dice.OneIn(2)) continue;  // A burst.
    for (int steps = dice.Between(1, 30); steps > 0; --steps) simulation.RunStep();
    if (dice.OneIn(3)) simulation.Cancel(dice.Between(std::max(0, number - 6), number));
  }
  simulation.RunAll();
}

class SchedulerProperty : public testing::TestWithParam<bool> {};

TEST_P(SchedulerProperty, ResultsEqualThoseOfAPlainLoop) {
  EngineCounters seen;
  size_t num_loads = 0;
  for (int seed = 0; seed < 130 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed);
    const SchedulerConfig config = RandomConfig(dice, /*overlaps=*/GetParam());
    Simulation simulation(config);
    RunRandomTraffic(dice, simulation, config.backend);
    simulation.ExpectPlainResults();
    num_loads += simulation.backend().loaded.size();
    seen.preemptions += simulation.counters().preemptions;
    seen.prefix_hit_tokens += simulation.counters().prefix_hit_tokens;
    seen.draft_tokens += simulation.counters().draft_tokens;
    seen.accepted_draft_tokens += simulation.counters().accepted_draft_tokens;
  }
  // The traffic did reach the hard paths.
  EXPECT_GT(num_loads, 500);
  EXPECT_GT(seen.preemptions, 50);
  EXPECT_GT(seen.prefix_hit_tokens, 1000);
  EXPECT_GT(seen.accepted_draft_tokens, 500);
  EXPECT_GT(seen.draft_tokens - seen.accepted_draft_tokens, 500);
}

INSTANTIATE_TEST_SUITE_P(Overlap, SchedulerProperty, testing::Bool());

}  // namespace
}  // namespace nibble::test
