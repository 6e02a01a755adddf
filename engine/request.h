// What the engine is asked to do, in tokens, and what it reports back.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "kernels/sampling.h"

namespace nibble {

class Grammar;
struct ServedAdapter;

// kernels/sampling.h defines the filters. The caller has checked the ranges.
struct SamplingParams {
  float temperature = 0;  // 0 is greedy.
  float top_p = 1;
  int top_k = 0;  // 0 keeps all.
  float min_p = 0;
  float presence_penalty = 0;    // Taken once from the logit of a token that has been generated.
  float frequency_penalty = 0;   // Taken for each time that it has been generated.
  float repetition_penalty = 1;  // Scales the logits of prompt and generated tokens, first of all.
  std::map<int32_t, float> logit_bias;
  // A token's random number is a function of these two and its position. A caller that was given
  // no seed draws one.
  uint64_t seed = 0;
  int choice = 0;
};

// One sequence to generate. Several choices are several requests, which share their prompt's pages.
struct Request {
  std::vector<int32_t> prompt;
  int max_tokens = std::numeric_limits<int>::max();  // 0 only reads the prompt, to score it.
  int min_tokens = 0;                // Stop tokens are forbidden until this many are out.
  std::vector<int32_t> stop_tokens;  // The model's end tokens too, unless they are to be ignored.
  SamplingParams sampling;
  // -1: no log-probabilities; else each token's own, and this many of the largest.
  int num_top_logprobs = -1;
  int num_prompt_top_logprobs = -1;  // The same for the prompt, which then bypasses cached pages.
  std::string cache_salt;            // Only requests with equal salts share pages.
  int priority = 0;                  // Lower runs first and is preempted last.
  // If set, only what it allows is generated. Stop tokens, of which there must be one, are allowed
  // where it may end; where it must end, they are allowed before min_tokens too.
  std::shared_ptr<const Grammar> grammar;
  std::shared_ptr<const ServedAdapter> adapter;  // Null runs the base model.
};

enum class FinishReason {
  kStop,    // The last token is a stop token.
  kLength,  // max_tokens or the context was reached.
  kCancelled,
  kError,
};

struct RequestTimes {
  using TimePoint = std::chrono::steady_clock::time_point;
  TimePoint submitted;
  TimePoint scheduled;  // When it first left the queue; the epoch if it never did.
  TimePoint event;      // When this event's step ended.
};

// What one step did for one request.
struct RequestEvent {
  // Entries for the next prompt tokens, from the second on. All come before any generated token.
  std::vector<SampleResult> prompt_logprobs;
  std::vector<int32_t> tokens;         // Newly generated: usually one, more after speculation.
  std::vector<SampleResult> logprobs;  // One for each of `tokens`, when asked for.
  int num_cached_tokens = 0;           // Of the prompt, found in the prefix cache.
  std::optional<FinishReason> finish;  // Set in the last event, which every request gets.
  std::optional<Error> error;          // Set with FinishReason::kError.
  RequestTimes times;
};

// Receives a request's events on the engine's thread. Its methods must neither block nor throw.
class RequestSink {
 public:
  virtual ~RequestSink() = default;

  virtual void OnEvent(RequestEvent event) = 0;
  // Follows OnEvent, once every request has had its event of that step. Sinks that share a consumer
  // can queue in OnEvent and wake it here, if it is not awake yet: once a step, not once a token.
  virtual void Flush() {}
};

}  // namespace nibble
