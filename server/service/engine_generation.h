// The Generation that the service makes: it submits a request's choices to the engine, and turns
// their events into deltas, usage, metrics and a line of the log.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/metrics/metrics.h"
#include "server/service/channel.h"
#include "server/service/choice_writer.h"
#include "server/service/generation.h"
#include "server/service/request_log.h"

namespace nibble {

// A request that has been checked and tokenized.
struct Job {
  std::string id;
  std::string request_id;
  std::string model;
  std::chrono::steady_clock::time_point arrival;
  std::vector<EncodedPrompt> prompts;
  int choices_per_prompt = 1;
  Request settings;  // For every choice, less its prompt and number.
  OutputRules rules;
};

class EngineGeneration final : public Generation {
 public:
  // Throws Error(kUnavailable) during a drain.
  EngineGeneration(Job job, const Tokenizer& tokenizer, Metrics& metrics, OpenChannels& open,
                   int max_unread_tokens);
  ~EngineGeneration() override;

  // Throws what Engine::Submit does; the destructor then cancels the choices that had started.
  void Submit(Engine& engine);

  void Watch(std::function<void()> wake) override;
  Progress Take() override;
  const std::string& id() const override { return job_.id; }
  const std::string& model() const override { return job_.model; }

 private:
  struct ChoiceState {
    ChoiceWriter writer;
    RequestTimes::TimePoint first_token;  // The epoch until there is one.
    RequestTimes::TimePoint last_token;
  };

  void Read(int index, const RequestEvent& event, std::vector<Delta>& deltas);
  void ObserveToken(ChoiceState& choice, RequestTimes::TimePoint time);
  void ObserveEnd(int index, const RequestTimes& times);
  const EncodedPrompt& PromptOf(int index) const;

  const Job job_;
  const Tokenizer& tokenizer_;
  Metrics& metrics_;
  OpenChannels& open_;
  const std::shared_ptr<Channel> channel_;
  std::vector<ChoiceState> choices_;
  int num_running_ = 0;
  bool failed_ = false;
  Usage usage_;
  std::optional<RequestRecord> record_;  // Once all its choices have been submitted.
  // Kept between calls for their capacity.
  std::vector<Channel::Entry> entries_;
  std::vector<Choice> pieces_;
};

}  // namespace nibble
