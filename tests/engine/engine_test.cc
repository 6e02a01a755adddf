// The engine through its public interface, with its thread running.
#include "engine/engine.h"

#include <gtest/gtest.h>

#include <future>
#include <numeric>
#include <thread>

#include "tests/engine/simulation.h"

namespace nibble::test {
namespace {

class JoiningSink : public RequestSink {
 public:
  void OnEvent(RequestEvent event) override {
    EXPECT_LE(event.times.submitted, event.times.event);
    EXPECT_TRUE(event.tokens.empty() || event.times.submitted <= event.times.scheduled);
    outcome_.Add(event);
  }
  void Flush() override {
    if (outcome_.finish) done.set_value(outcome_);
  }

  std::promise<Outcome> done;

 private:
  Outcome outcome_;
};

struct Submitted {
  std::future<Outcome> outcome;
  RequestHandle handle;
};

Submitted SubmitTo(Engine& engine, const Request& request) {
  auto sink = std::make_shared<JoiningSink>();
  return {sink->done.get_future(), engine.Submit(request, sink)};
}

std::optional<ErrorKind> RefusalOf(Engine& engine, const Request& request) {
  try {
    SubmitTo(engine, request);
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

Request GuidedRequest(std::shared_ptr<const Grammar> grammar) {
  Request request = MakeRequest(5, 100);
  request.min_tokens = 100;
  request.stop_tokens = {9};
  request.grammar = std::move(grammar);
  return request;
}

class EngineTest : public testing::TestWithParam<bool> {
 protected:
  EngineTest() { info_.overlaps_host = GetParam(); }

  Engine& Start(std::function<void(const StepPlan&)> on_forward = {}, EngineOptions options = {}) {
    auto backend = std::make_unique<FakeBackend>(info_, windows_);
    backend->on_forward = std::move(on_forward);
    return engine_.emplace(std::move(backend), windows_, kFakeVocab, options);
  }

  // Makes the engine stop inside its third step until `resume_` is set.
  std::function<void(const StepPlan&)> PauseInThirdStep() {
    return [this](const StepPlan&) {
      if (++num_steps_ != 3) return;
      paused_.set_value();
      resume_.get_future().wait();
    };
  }

  BackendInfo info_ = FakeInfo();
  const std::vector<int> windows_ = {0};
  int num_steps_ = 0;
  std::promise<void> paused_;
  std::promise<void> resume_;
  std::optional<Engine> engine_;
};

TEST_P(EngineTest, ServesManyThreadsAndCountsWhatItDid) {
  Engine& engine = Start();
  std::vector<std::thread> clients;
  clients.reserve(10);
  for (int client = 0; client < 10; ++client) {
    clients.emplace_back([&, client] {
      for (int length = 1; length <= 5; ++length) {
        const Request request = MakeRequest(10 * length, 20, client);
        EXPECT_EQ(SubmitTo(engine, request).outcome.get().logprobs,
                  RunAlone(request, windows_, info_.max_context).logprobs);
      }
    });
  }
  for (std::thread& client : clients) client.join();
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.counters.prompt_tokens, 10 * 150);
  EXPECT_EQ(stats.counters.generated_tokens, 50 * 20);
  EXPECT_EQ(stats.num_running + stats.num_waiting, 0);
  EXPECT_EQ(stats.kv_usage, 0);
}

TEST_P(EngineTest, RefusesWhatCouldNeverRun) {
  info_.num_pages = 8;
  Engine& engine = Start();
  EXPECT_EQ(engine.info().max_context, 32);
  EXPECT_EQ(RefusalOf(engine, MakeRequest(33, 1)), ErrorKind::kContextOverflow);
  for (const Request& request :
       std::vector<Request>{{},
                            {.prompt = {kFakeVocab}},
                            {.prompt = {-1}},
                            {.prompt = {1}, .max_tokens = -1},
                            {.prompt = {1}, .stop_tokens = {kFakeVocab}},
                            {.prompt = {1}, .sampling = {.logit_bias = {{kFakeVocab, 1}}}},
                            {.prompt = {1}, .num_top_logprobs = kMaxTopLogprobs + 1}}) {
    EXPECT_EQ(RefusalOf(engine, request), ErrorKind::kInvalidArgument);
  }
  const Outcome outcome = SubmitTo(engine, {.prompt = {1, 2}}).outcome.get();
  EXPECT_EQ(outcome.tokens.size(), 30);
  EXPECT_EQ(outcome.finish, FinishReason::kLength);
}

TEST_P(EngineTest, InMidStepItAnswersRefusesAndTakesCancellations) {
  info_.max_sequences = 1;
  Engine& engine = Start(PauseInThirdStep(), {.max_queued_requests = 2});
  Submitted running = SubmitTo(engine, MakeRequest(5, 100));
  paused_.get_future().wait();
  Submitted dropped = SubmitTo(engine, MakeRequest(5, 100));
  Submitted kept = SubmitTo(engine, MakeRequest(5, 100));
  EXPECT_EQ(RefusalOf(engine, MakeRequest(5, 100)), ErrorKind::kOverloaded);
  EXPECT_EQ(engine.stats().num_running, 1);
  EXPECT_EQ(engine.stats().num_waiting, 2);
  EXPECT_GT(engine.stats().kv_usage, 0);

  running.handle.Cancel();
  dropped.handle = {};
  resume_.set_value();
  const Outcome cancelled = running.outcome.get();
  EXPECT_EQ(cancelled.finish, FinishReason::kCancelled);
  EXPECT_LE(cancelled.tokens.size(), 3);
  EXPECT_EQ(dropped.outcome.get().finish, FinishReason::kCancelled);
  EXPECT_EQ(kept.outcome.get().logprobs, RunAlone(MakeRequest(5, 100), windows_, 256).logprobs);
}

TEST_P(EngineTest, ARowWithoutATokenFailsItsRequestAlone) {
  Engine& engine = Start(PauseInThirdStep());
  Submitted sound = SubmitTo(engine, MakeRequest(5, 100));
  paused_.get_future().wait();
  Submitted poisoned = SubmitTo(engine, {.prompt = {1, kPoisonToken}});
  resume_.set_value();
  EXPECT_EQ(poisoned.outcome.get().error.value().kind(), ErrorKind::kInternal);
  EXPECT_EQ(sound.outcome.get().logprobs, RunAlone(MakeRequest(5, 100), windows_, 256).logprobs);
  EXPECT_FALSE(engine.stats().failure);
}

TEST_P(EngineTest, ASlowMaskHoldsUpOnlyItsOwnRequest) {
  Engine& engine = Start();
  const auto slow = std::make_shared<FakeGrammar>();
  slow->on_mask = [this](std::span<const int32_t> output) {
    if (output.size() != 3) return;
    paused_.set_value();
    resume_.get_future().wait();
  };
  const Request request = GuidedRequest(slow);
  Submitted held = SubmitTo(engine, request);
  paused_.get_future().wait();
  for (const Request& other :
       {MakeRequest(5, 50), GuidedRequest(std::make_shared<FakeGrammar>())}) {
    EXPECT_EQ(SubmitTo(engine, other).outcome.get().logprobs,
              RunAlone(other, windows_, 256).logprobs);
  }
  resume_.set_value();
  const Outcome outcome = held.outcome.get();
  EXPECT_EQ(outcome.logprobs, RunAlone(request, windows_, 256).logprobs);
  // The end of the grammar overrules min_tokens.
  EXPECT_EQ(outcome.tokens.size(), FakeGrammar::kLength + 1);
  EXPECT_EQ(outcome.finish, FinishReason::kStop);
}

TEST_P(EngineTest, AGrammarThatFailsEndsItsRequestAlone) {
  Engine& engine = Start();
  const auto failing = std::make_shared<FakeGrammar>();
  failing->on_mask = [](std::span<const int32_t> output) {
    if (output.size() == 3) throw Error(ErrorKind::kInvalidArgument, "too complex");
  };
  Submitted sound = SubmitTo(engine, MakeRequest(5, 100));
  const Outcome failed = SubmitTo(engine, GuidedRequest(failing)).outcome.get();
  EXPECT_STREQ(failed.error.value().what(), "too complex");
  EXPECT_EQ(failed.tokens.size(), 3);
  EXPECT_EQ(sound.outcome.get().logprobs, RunAlone(MakeRequest(5, 100), windows_, 256).logprobs);
  EXPECT_EQ(RefusalOf(engine, {.prompt = {1}, .grammar = failing}), ErrorKind::kInvalidArgument);
}

TEST_P(EngineTest, StopTokensThatBlockTheGrammarAreTheRequestsFault) {
  Request request = GuidedRequest(std::make_shared<FakeGrammar>());
  request.stop_tokens.resize(kFakeVocab);
  std::iota(request.stop_tokens.begin(), request.stop_tokens.end(), 0);
  request.min_tokens = 0;
  ASSERT_FALSE(FakeGrammar::MaskAfter({}).may_end);
  const Outcome outcome = SubmitTo(Start(), request).outcome.get();
  EXPECT_EQ(outcome.error.value().kind(), ErrorKind::kInvalidArgument);
  EXPECT_TRUE(outcome.tokens.empty());
}

TEST_P(EngineTest, ADeviceFaultFailsEveryRequestForGood) {
  info_.max_sequences = 1;
  Engine& engine = Start([this, pause = PauseInThirdStep()](const StepPlan& plan) {
    pause(plan);
    if (num_steps_ == 3) throw std::runtime_error("the device is lost");
  });
  Submitted running = SubmitTo(engine, MakeRequest(5, 100));
  paused_.get_future().wait();
  Submitted waiting = SubmitTo(engine, MakeRequest(5, 100));
  resume_.set_value();
  for (Submitted* each : {&running, &waiting}) {
    EXPECT_STREQ(each->outcome.get().error.value().what(), "the engine failed: the device is lost");
  }
  EXPECT_EQ(engine.stats().failure, "the device is lost");
  EXPECT_EQ(RefusalOf(engine, MakeRequest(5, 1)), ErrorKind::kUnavailable);
}

TEST_P(EngineTest, EveryRequestEndsBeforeTheEngineDoes) {
  Engine& engine = Start();
  std::vector<Submitted> requests(100);
  for (Submitted& each : requests) each = SubmitTo(engine, MakeRequest(5, 250));
  engine_.reset();
  for (Submitted& each : requests) {
    ASSERT_EQ(each.outcome.wait_for(std::chrono::seconds(0)), std::future_status::ready);
    const Outcome outcome = each.outcome.get();
    EXPECT_TRUE(outcome.tokens.size() == 250 ||
                outcome.error.value().kind() == ErrorKind::kUnavailable);
  }
}

TEST_P(EngineTest, NamesTheAdaptersInUseAndRefusesThoseThatNoSlotHolds) {
  info_.max_adapters = 1;
  std::promise<void> submitted;
  Engine& engine = Start([this, &submitted, pause = PauseInThirdStep()](const StepPlan& plan) {
    if (num_steps_ == 0) submitted.get_future().wait();
    pause(plan);
  });
  std::vector<Submitted> requests;
  for (const char* name : {"a", "c", "b", "c"}) {
    requests.push_back(SubmitTo(engine, {.prompt = {1}, .adapter = FakeAdapter(*name, name)}));
  }
  submitted.set_value();
  paused_.get_future().wait();
  EXPECT_EQ(engine.stats().running_adapters, std::vector<std::string>{"a"});
  EXPECT_EQ(engine.stats().waiting_adapters, (std::vector<std::string>{"b", "c"}));
  resume_.set_value();
  for (Submitted& each : requests) each.outcome.wait();
  EXPECT_TRUE(engine.stats().running_adapters.empty());
  const auto wide = std::make_shared<ServedAdapter>("wide", Adapter{{{.rank = 2}}});
  EXPECT_EQ(RefusalOf(engine, {.prompt = {1}, .adapter = wide}), ErrorKind::kInvalidArgument);
}

TEST_P(EngineTest, SlicesRunOnEndUntilARequestComesAndThenBetweenItsSteps) {
  info_.training_slice_seconds = 1;
  std::string order;
  Engine& engine =
      Start([&](const StepPlan&) { order += 'F'; }, {.speculation = false, .slice_seconds = 0.5});
  Submitted request;
  engine.RunInSlices([&](Backend&, double seconds) {
    EXPECT_EQ(seconds, 0.5);
    EXPECT_EQ(engine.stats().num_sliced_tasks, 1);
    order += 's';
    if (order.size() == 3) request = SubmitTo(engine, MakeRequest(5, 3));
    return order.size() == 12;
  });
  EXPECT_EQ(order, "sssFsFsFssss");
  EXPECT_EQ(request.outcome.get().logprobs, RunAlone(MakeRequest(5, 3), windows_, 256).logprobs);
  EXPECT_EQ(engine.stats().num_sliced_tasks, 0);
}

TEST_P(EngineTest, SlicedTasksTakeTurnsAndCountAsProgress) {
  Engine& engine = Start();
  std::string order;
  auto last_progress = engine.stats().last_progress;
  const auto run = [&](char name) {
    engine.RunInSlices([&](Backend&, double) {
      const EngineStats stats = engine.stats();
      EXPECT_GT(stats.last_progress, std::exchange(last_progress, stats.last_progress));
      if (stats.num_sliced_tasks == 2 && order.size() < 6) order += name;
      return order.size() == 6;
    });
  };
  std::thread other(run, 'a');
  run('b');
  other.join();
  EXPECT_TRUE(order == "ababab" || order == "bababa") << order;
}

std::optional<ErrorKind> FailureOf(Engine& engine, const std::function<void()>& slice) {
  try {
    engine.RunInSlices([&](Backend&, double) {
      slice();
      return false;
    });
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

TEST_P(EngineTest, AnErrorEndsItsSlicedTaskAndAFaultTheEngine) {
  Engine& engine = Start();
  EXPECT_EQ(FailureOf(engine, [] { throw Error(ErrorKind::kInvalidArgument, "too large"); }),
            ErrorKind::kInvalidArgument);
  EXPECT_EQ(SubmitTo(engine, MakeRequest(5, 3)).outcome.get().finish, FinishReason::kLength);
  EXPECT_EQ(FailureOf(engine, [] { throw std::runtime_error("the device is lost"); }),
            ErrorKind::kUnavailable);
  EXPECT_EQ(engine.stats().failure, "the device is lost");
  EXPECT_EQ(FailureOf(engine, [] { ADD_FAILURE(); }), ErrorKind::kUnavailable);
}

TEST_P(EngineTest, ASlicedTaskEndsWithTheEngine) {
  Engine& engine = Start();
  auto failure = std::async(std::launch::async, [&] {
    return FailureOf(engine, [this] {
      if (++num_steps_ == 1) paused_.set_value();
    });
  });
  paused_.get_future().wait();
  engine_.reset();
  EXPECT_EQ(failure.get(), ErrorKind::kUnavailable);
}

INSTANTIATE_TEST_SUITE_P(Overlap, EngineTest, testing::Bool());

}  // namespace
}  // namespace nibble::test
