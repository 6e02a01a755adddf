// The scheduler's policies: what is shared, who waits, and who gives way.
#include <gtest/gtest.h>

#include "tests/engine/simulation.h"

namespace nibble::test {
namespace {

TEST(PrefixReuse, SkipsWholePagesButAlwaysComputesTheLastToken) {
  Simulation simulation({FakeInfo(), {0}});
  simulation.Add(MakeRequest(20, 1));
  simulation.RunAll();
  const int same = simulation.Add(MakeRequest(20, 1));
  const int longer = simulation.Add(MakeRequest(30, 1));
  simulation.RunAll();
  EXPECT_EQ(simulation.outcome(same).num_cached_tokens, 16);
  EXPECT_EQ(simulation.outcome(longer).num_cached_tokens, 20);
  EXPECT_EQ(simulation.counters().prefix_query_tokens, 70);
  EXPECT_EQ(simulation.counters().prefix_hit_tokens, 36);
  EXPECT_EQ(simulation.counters().prompt_tokens, 70);
}

TEST(PrefixReuse, CoversTheReplyInTheNextTurn) {
  Simulation simulation({FakeInfo(), {0}});
  simulation.Add(MakeRequest(10, 15));
  simulation.RunAll();
  const int next = simulation.Add({.prompt = simulation.sequence(0).tokens, .max_tokens = 1});
  simulation.RunAll();
  EXPECT_EQ(simulation.outcome(next).num_cached_tokens, 24);
}

TEST(PrefixReuse, IsOffAcrossSaltsForScoringAndWhenDisabled) {
  Request salted = MakeRequest(20, 1);
  salted.cache_salt = "other";
  Request scored = MakeRequest(20, 1);
  scored.num_prompt_top_logprobs = 0;
  for (const auto& [caching, second] :
       {std::pair(true, salted), std::pair(true, scored), std::pair(false, MakeRequest(20, 1))}) {
    Simulation simulation({FakeInfo(), {0}, caching});
    simulation.Add(MakeRequest(20, 1));
    simulation.RunAll();
    simulation.Add(second);
    simulation.RunAll();
    EXPECT_EQ(simulation.num_rows(), 40);
  }
}

TEST(PrefixReuse, ChoicesThatArriveTogetherReadTheirPromptOnce) {
  Simulation simulation({FakeInfo(), {0}, true, false});
  Request request = MakeRequest(101, 10);
  request.sampling.temperature = 4;
  for (; request.sampling.choice < 4; ++request.sampling.choice) simulation.Add(request);
  simulation.RunAll();
  EXPECT_EQ(simulation.num_rows(), 100 + 4 * 10);
  EXPECT_NE(simulation.outcome(0).tokens, simulation.outcome(1).tokens);
  simulation.ExpectPlainResults();
}

TEST(PrefixReuse, EvictsTheEndOfTheLongestUnusedPrefix) {
  BackendInfo info = FakeInfo();
  info.num_pages = 12;
  info.max_context = 48;
  Simulation simulation({info, {0}});
  // Each prompt leaves 4 full pages and needs 5, so the last two each evict.
  for (const int first : {0, 1, 0, 2, 1}) {
    simulation.Add(MakeRequest(17, 1, first));
    simulation.RunAll();
  }
  EXPECT_EQ(simulation.outcome(2).num_cached_tokens, 16);
  EXPECT_EQ(simulation.outcome(4).num_cached_tokens, 12);
}

TEST(SlidingWindow, HoldsOnlyThePagesItSeesAndStillReusesThem) {
  BackendInfo info = FakeInfo();
  info.num_pages = 64;
  Simulation simulation({info, {8, 0}, true, false});
  simulation.Add(MakeRequest(41, 100));
  for (int step = 0; step < 50; ++step) simulation.RunStep();
  EXPECT_LE(simulation.cache().groups()[0].pool.num_in_use(), 3);
  EXPECT_EQ(simulation.cache().groups()[1].pool.num_in_use(), 23);
  const int warm = simulation.Add(MakeRequest(41, 5));
  simulation.RunAll();
  EXPECT_EQ(simulation.outcome(warm).num_cached_tokens, 40);
  simulation.ExpectPlainResults();
}

TEST(SlidingWindow, AHitNeedsNoPageBehindTheWindow) {
  KvCache cache({4}, /*num_pages=*/4, /*page_size=*/4);
  PrefixKeys prefix("", {}, 4);
  prefix.Extend(MakeRequest(40, 0).prompt);
  PageTables tables = cache.Attach({});
  for (int page = 0; page < 10; ++page) {
    ASSERT_TRUE(cache.Advance(tables, 4 * page, 4 * page + 4));
    cache.Publish(tables, prefix.keys().first(page + 1));
  }
  EXPECT_EQ(cache.LongestHit(prefix.keys()), 10);
  EXPECT_EQ(cache.LongestHit(prefix.keys().first(6)), 0);
}

TEST(ChunkedPrefill, TimeIsBudgetedOnlyWhileOthersDecodeAndCountsTheContext) {
  BackendInfo info = FakeInfo();
  info.cost.seconds_per_token = 1;
  info.cost.seconds_per_pair = 0.0625;
  info.cost.budget_seconds = 24;
  Simulation simulation({info, {0}});
  std::vector<size_t> rows;
  simulation.backend().on_forward = [&](const StepPlan& plan) {
    rows.push_back(plan.tokens.size());
  };
  simulation.Add(MakeRequest(64, 100));
  simulation.RunStep();
  simulation.Add(MakeRequest(200, 1, 1));
  for (int step = 0; step < 3; ++step) simulation.RunStep();
  EXPECT_EQ(rows, (std::vector<size_t>{64, 1 + 16, 1 + 10, 1 + 8}));
  EXPECT_EQ(simulation.outcome(0).tokens.size(), 4);
}

TEST(Pressure, TheYoungestGivesWayAndLowerPriorityFirst) {
  for (const int priority_of_first : {0, 1}) {
    BackendInfo info = FakeInfo();
    info.num_pages = 16;
    info.max_context = 64;
    Simulation simulation({info, {0}});
    Request first = MakeRequest(8, 50);
    first.priority = priority_of_first;
    simulation.Add(first);
    simulation.Add(MakeRequest(8, 50, 1));
    while (simulation.counters().preemptions == 0) simulation.RunStep();
    EXPECT_EQ(simulation.sequence(priority_of_first == 0 ? 1 : 0).num_computed, 0);
    simulation.RunAll();
    EXPECT_EQ(simulation.counters().preemptions, 1);
    EXPECT_EQ(simulation.counters().prompt_tokens, 16);
    simulation.ExpectPlainResults();
  }
}

TEST(Pressure, ARequestThatWouldTakeTheLastPageWaits) {
  BackendInfo info = FakeInfo();
  info.num_pages = 8;
  info.max_context = 32;
  Simulation simulation({info, {0}});
  simulation.Add(MakeRequest(16, 4));
  simulation.Add(MakeRequest(16, 4, 1));
  simulation.RunAll();
  EXPECT_EQ(simulation.counters().preemptions, 0);
}

TEST(Sampling, UniformsAreSpreadAndDependOnEveryArgument) {
  std::array<int, 4> quarters{};
  for (int position = 0; position < 4000; ++position) {
    ++quarters.at(static_cast<size_t>(4 * SampleUniform(1, 0, position)));
  }
  for (const int count : quarters) EXPECT_NEAR(count, 1000, 100);
  EXPECT_NE(SampleUniform(1, 0, 5), SampleUniform(2, 0, 5));
  EXPECT_NE(SampleUniform(1, 1, 5), SampleUniform(2, 0, 5));
  EXPECT_NE(SampleUniform(1, 1, 5), SampleUniform(1, 0, 6));
}

TEST(Scheduler, PagesOfARequestWithBadLogitsAreNotReused) {
  const SchedulerConfig config = {FakeInfo(), {0}, /*prefix_caching=*/true};
  const int length = 3 * config.backend.page_size + 1;
  Simulation simulation(config);
  Request poisoned = MakeRequest(length, 1);
  poisoned.prompt.push_back(kPoisonToken);
  std::vector<int> cached;
  for (const Request& request : {poisoned, MakeRequest(length, 1), MakeRequest(length, 1)}) {
    const int number = simulation.Add(request);
    simulation.RunAll();
    cached.push_back(simulation.outcome(number).num_cached_tokens);
  }
  EXPECT_EQ(simulation.outcome(0).finish, FinishReason::kError);
  EXPECT_EQ(cached, (std::vector{0, 0, length - 1}));
}

}  // namespace
}  // namespace nibble::test
