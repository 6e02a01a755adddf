#include "server/service/engine_generation.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace nibble {
namespace {

double SecondsBetween(RequestTimes::TimePoint begin, RequestTimes::TimePoint end) {
  return std::chrono::duration<double>(end - begin).count();
}

}  // namespace

EngineGeneration::EngineGeneration(Job job, const Tokenizer& tokenizer, Metrics& metrics,
                                   OpenChannels& open, int max_unread_tokens)
    : job_(std::move(job)),
      tokenizer_(tokenizer),
      metrics_(metrics),
      open_(open),
      channel_(std::make_shared<Channel>(max_unread_tokens)) {
  open_.Add(*channel_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the log replaces bad UTF-8, and so never throws on it.
EngineGeneration::~EngineGeneration() {
  channel_->Watch(nullptr);
  channel_->Fail(Error(ErrorKind::kUnavailable, "the client has left"));
  for (int i = 0; i < num_running_; ++i) {
    metrics_.ObserveChoice({.outcome = failed_ ? Outcome::kError : Outcome::kAbort});
  }
  if (record_) record_->Log(job_.id, job_.request_id, job_.model, usage_);
  open_.Remove(*channel_);
}

void EngineGeneration::Submit(Engine& engine) {
  const int num_choices = static_cast<int>(job_.prompts.size()) * job_.choices_per_prompt;
  for (int index = 0; index < num_choices; ++index) {
    Request request = job_.settings;
    request.prompt = PromptOf(index).tokens;
    request.grammar = PromptOf(index).grammar;
    request.sampling.choice = index % job_.choices_per_prompt;
    choices_.push_back({ChoiceWriter(index, tokenizer_, job_.rules, PromptOf(index))});
    channel_->Submit(engine, index, std::move(request));
    ++num_running_;
  }
  record_.emplace(job_.arrival, num_choices);
}

void EngineGeneration::Watch(std::function<void()> wake) { channel_->Watch(std::move(wake)); }

Progress EngineGeneration::Take() {
  if (failed_) return {.done = true};
  const Usage before = usage_;
  Progress progress;
  std::optional<Error> error = channel_->Take(entries_);
  for (const auto& [index, event] : entries_) {
    // After a stop string the engine runs on for a step or two, and then reports a cancellation.
    if (choices_[index].writer.end()) continue;
    if (event.error) {
      channel_->Fail(*event.error);
      error = event.error;
      break;
    }
    Read(index, event, progress.deltas);
  }
  metrics_.CountTokens(usage_.prompt_tokens - before.prompt_tokens,
                       usage_.completion_tokens - before.completion_tokens);
  failed_ = error && num_running_ > 0;
  if (failed_) {
    record_->NoteFailure(error->kind());
    progress.error = std::move(error);
  }
  progress.done = failed_ || num_running_ == 0;
  return progress;
}

void EngineGeneration::Read(int index, const RequestEvent& event, std::vector<Delta>& deltas) {
  ChoiceState& choice = choices_[index];
  const bool is_first = choice.writer.num_generated() == 0;
  const int num_reasoning_before = choice.writer.num_reasoning_tokens();
  pieces_.clear();
  choice.writer.Write(event, pieces_);
  if (pieces_.empty()) return;

  if (is_first && index % job_.choices_per_prompt == 0) {
    usage_.prompt_tokens += std::ssize(PromptOf(index).tokens);
    usage_.cached_tokens += event.num_cached_tokens;
  }
  const int64_t num_reasoning =
      usage_.reasoning_tokens + choice.writer.num_reasoning_tokens() - num_reasoning_before;
  for (Choice& piece : pieces_) {
    usage_.completion_tokens += std::ssize(piece.tokens);
    usage_.reasoning_tokens = std::min(num_reasoning, usage_.completion_tokens);
    deltas.push_back({std::move(piece), usage_});
  }
  ObserveToken(choice, event.times.event);
  record_->NoteToken(event.times, choice.writer.end());
  if (choice.writer.end()) {
    channel_->Cancel(index);
    --num_running_;
    ObserveEnd(index, event.times);
  }
}

void EngineGeneration::ObserveToken(ChoiceState& choice, RequestTimes::TimePoint time) {
  if (choice.first_token == RequestTimes::TimePoint()) {
    choice.first_token = time;
    metrics_.ObserveFirstToken(SecondsBetween(job_.arrival, time));
  } else {
    metrics_.ObserveNextToken(SecondsBetween(choice.last_token, time));
  }
  choice.last_token = time;
}

void EngineGeneration::ObserveEnd(int index, const RequestTimes& times) {
  const ChoiceState& choice = choices_[index];
  metrics_.ObserveChoice({
      .outcome = choice.writer.end() == ChoiceEnd::kLength ? Outcome::kLength : Outcome::kStop,
      .prompt_tokens = std::ssize(PromptOf(index).tokens),
      .generated_tokens = choice.writer.num_generated(),
      .queue_seconds = SecondsBetween(times.submitted, times.scheduled),
      .prefill_seconds = SecondsBetween(times.scheduled, choice.first_token),
      .decode_seconds = SecondsBetween(choice.first_token, times.event),
      .total_seconds = SecondsBetween(job_.arrival, times.event),
  });
}

const EncodedPrompt& EngineGeneration::PromptOf(int index) const {
  return job_.prompts[index / job_.choices_per_prompt];
}

}  // namespace nibble
