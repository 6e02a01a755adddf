#include "tests/engine/simulation.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

namespace nibble::test {

Request MakeRequest(int length, int max_tokens, int first) {
  Request request{.prompt = {first}, .max_tokens = max_tokens, .num_top_logprobs = 0};
  std::mt19937 random(first);
  while (std::ssize(request.prompt) < length) request.prompt.push_back(random() % kPoisonToken);
  return request;
}

Simulation::Simulation(const SchedulerConfig& config)
    : config_(config),
      backend_(config.backend, config.cache_windows),
      scheduler_(config),
      runner_(scheduler_, backend_) {}

int Simulation::Add(const Request& request) {
  scheduler_.Add(sequences_.emplace_back(std::make_shared<Sequence>(request, config_)));
  outcomes_.emplace_back();
  return static_cast<int>(sequences_.size()) - 1;
}

void Simulation::Cancel(int number) {
  scheduler_.EndIf([&](const Sequence& each) { return &each == sequences_[number].get(); },
                   FinishReason::kCancelled);
}

void Simulation::RunStep() {
  Step step = scheduler_.Next();
  num_rows_ += static_cast<int>(step.plan.tokens.size());
  runner_.Run(std::move(step));
  for (const SequenceEvent& each : scheduler_.TakeEvents()) {
    outcomes_[each.sequence->arrival].Add(each.event);
  }
  AuditPages();
}

void Simulation::RunAll() {
  int steps = 0;
  do {
    ASSERT_LT(++steps, 100000) << "the scheduler makes no progress";
    RunStep();
  } while (!runner_.idle());
  EXPECT_EQ(cache().usage(), 0);
}

void Simulation::AuditPages() const {
  for (size_t g = 0; g < cache().groups().size(); ++g) {
    const PagePool& pool = cache().groups()[g].pool;
    std::vector<int> users(pool.num_pages());
    for (const SequencePtr& sequence : sequences_) {
      if (sequence->pages.by_group.empty()) continue;
      for (const int32_t page : sequence->pages.by_group[g]) {
        if (page != kNoPage) ++users.at(page);
      }
    }
    int in_use = 0;
    for (int page = 0; page < pool.num_pages(); ++page) {
      ASSERT_EQ(pool.num_users(page), users[page]);
      in_use += users[page] > 0 ? 1 : 0;
    }
    ASSERT_EQ(pool.num_in_use(), in_use);
    ASSERT_EQ(pool.num_free() + pool.num_evictable() + in_use, pool.num_pages());
  }
}

void Simulation::ExpectPlainResults() const {
  int64_t num_generated = 0;
  for (size_t i = 0; i < sequences_.size(); ++i) {
    SCOPED_TRACE("request " + std::to_string(i));
    const Outcome& got = outcomes_[i];
    Outcome want =
        RunAlone(sequences_[i]->request, config_.cache_windows, config_.backend.max_context);
    if (got.finish == FinishReason::kCancelled) {
      want.finish = got.finish;
      want.tokens.resize(std::min(want.tokens.size(), got.tokens.size()));
      want.logprobs.resize(std::min(want.logprobs.size(), got.tokens.size()));
      want.prompt_logprobs.resize(
          std::min(want.prompt_logprobs.size(), got.prompt_logprobs.size()));
    }
    EXPECT_EQ(got.tokens, want.tokens);
    EXPECT_EQ(got.logprobs, want.logprobs);
    EXPECT_EQ(got.prompt_logprobs, want.prompt_logprobs);
    EXPECT_EQ(got.finish, want.finish);
    num_generated += std::ssize(got.tokens);
  }
  EXPECT_EQ(counters().generated_tokens, num_generated);
}

}  // namespace nibble::test
