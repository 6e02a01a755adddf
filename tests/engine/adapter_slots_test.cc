// The scheduler's policies for adapters: what they share, what is evicted, and who waits.
#include <gtest/gtest.h>

#include <random>

#include "tests/engine/simulation.h"

namespace nibble::test {
namespace {

// Adapter 0 is the base model.
Request AdaptedRequest(int adapter, int max_tokens) {
  Request request = MakeRequest(20, max_tokens);
  if (adapter > 0) request.adapter = FakeAdapter(adapter);
  return request;
}

SchedulerConfig ConfigWithSlots(int num_slots) {
  BackendInfo info = FakeInfo();
  info.max_adapters = num_slots;
  return {.backend = info, .cache_windows = {0}, .speculation = false};
}

// Every adapter here has one name, as the versions of a replaced one do.
TEST(AdapterScheduling, OnlyEqualContentSharesPagesAndSlots) {
  Simulation simulation(ConfigWithSlots(2));
  std::vector<int> cached;
  for (const int adapter : {0, 1, 2, 1, 3, 1, 2, 0}) {
    const int number = simulation.Add(AdaptedRequest(adapter, 2));
    simulation.RunAll();
    cached.push_back(simulation.outcome(number).num_cached_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, 0, 16, 0, 16, 16, 16}));
  EXPECT_EQ(simulation.backend().loaded, (std::vector{1, 2, 3, 2}));  // The least recent goes.
  simulation.ExpectPlainResults();
}

TEST(AdapterScheduling, AScaleIsContentToo) {
  Adapter rescaled = FakeAdapter(1)->weights;
  rescaled.pairs[0].scale = 2;
  EXPECT_NE(ServedAdapter("fake", rescaled).digest, FakeAdapter(1)->digest);
  EXPECT_EQ(FakeAdapter(1, "other")->digest, FakeAdapter(1)->digest);
}

TEST(AdapterScheduling, AWaitingAdapterHoldsUpOneSlotAndNobodyElse) {
  Simulation simulation(ConfigWithSlots(2));
  for (const int adapter : {1, 1, 2}) simulation.Add(AdaptedRequest(adapter, 30));
  for (int i = 0; i < 5; ++i) simulation.RunStep();
  std::vector<int> numbers;
  for (const int adapter : {3, 3, 2, 1, 0}) {
    numbers.push_back(simulation.Add(AdaptedRequest(adapter, 5)));
  }
  for (int i = 0; i < 10; ++i) simulation.RunStep();
  std::vector<bool> finished;
  finished.reserve(numbers.size());
  for (const int number : numbers) {
    finished.push_back(simulation.outcome(number).finish.has_value());
  }
  EXPECT_EQ(finished, (std::vector{false, false, false, true, true}));
  simulation.RunAll();
  simulation.ExpectPlainResults();
}

TEST(AdapterScheduling, ThoseThatWaitedForOneAdapterRunTogether) {
  Simulation simulation(ConfigWithSlots(1));
  for (const int adapter : {1, 2, 3, 1, 2, 3, 1, 2}) simulation.Add(AdaptedRequest(adapter, 10));
  simulation.RunAll();
  EXPECT_EQ(simulation.backend().loaded, (std::vector{1, 2, 3}));
  simulation.ExpectPlainResults();
}

TEST(AdapterScheduling, NoStreamOfOthersStarvesARequest) {
  constexpr int kLongest = 12;
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const int num_slots = 1 + seed % 3;
    Simulation simulation(ConfigWithSlots(num_slots));
    const auto add_another = [&] {
      const int adapter = 1 + static_cast<int>(random() % num_slots);
      simulation.Add(AdaptedRequest(adapter, kLongest - static_cast<int>(random() % 4)));
      simulation.RunStep();
      simulation.RunStep();
    };
    for (int i = 0; i < 10; ++i) add_another();
    const int rare = simulation.Add(AdaptedRequest(9, 1));
    for (int i = 0; i < kLongest; ++i) add_another();
    EXPECT_TRUE(simulation.outcome(rare).finish) << "seed " << seed;
  }
}

}  // namespace
}  // namespace nibble::test
