#include "server/bench/load.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace nibble::bench {
namespace {

// Ends its oldest request whenever the caller has time to wait, or never.
class FakeClient final : public Client {
 public:
  explicit FakeClient(bool answers) : answers_(answers) {}

  std::string FindModel() override { return "fake"; }

  void Send(const Prompt& /*prompt*/, const RequestOptions& /*options*/, Trace& trace) override {
    open_.push_back(&trace);
    most_open_ = std::max(most_open_, NumOpen());
  }

  void Poll(double deadline) override {
    if (!answers_ || open_.empty() || deadline <= Now()) return;
    open_.front()->End(Now(), "");
    open_.pop_front();
  }

  int NumOpen() const override { return static_cast<int>(open_.size()); }
  void CancelAll() override { open_.clear(); }
  int most_open() const { return most_open_; }

 private:
  const bool answers_;
  std::deque<Trace*> open_;
  int most_open_ = 0;
};

TEST(LoadTest, AClosedLoopKeepsItsRequestsOpenUntilAllAreSent) {
  FakeClient client(/*answers=*/true);
  const auto run = RunLoad(client, {.concurrency = 3, .num_prompts = 10, .max_seconds = 600},
                           SyntheticPrompts({}, 0), {}, [](int, int, double) { return true; });
  EXPECT_EQ(client.most_open(), 3);
  ASSERT_EQ(run.traces.size(), 10);
  for (const Trace& trace : run.traces) EXPECT_EQ(trace.outcome, Outcome::kCompleted);
}

TEST(LoadTest, ArrivalsDoNotWaitForRepliesAndAStopCutsThem) {
  FakeClient client(/*answers=*/false);
  const auto run =
      RunLoad(client, {.rate = 1000, .num_prompts = 10, .max_seconds = 600},
              SyntheticPrompts({}, 0), {}, [](int, int num_open, double) { return num_open < 10; });
  EXPECT_EQ(client.most_open(), 10);
  EXPECT_EQ(client.NumOpen(), 0);
  for (const Trace& trace : run.traces) EXPECT_EQ(trace.outcome, Outcome::kOpen);
}

}  // namespace
}  // namespace nibble::bench
