#include "server/service/request_log.h"

#include <chrono>

#include "server/service/log.h"

namespace nibble {

void RequestRecord::NoteToken(const RequestTimes& times, std::optional<ChoiceEnd> end) {
  if (!first_token_) first_token_ = times;
  last_token_ = times.event;
  if (end) ++num_ended_;
  reached_length_ |= end == ChoiceEnd::kLength;
}

void RequestRecord::Log(std::string_view id, std::string_view request_id, std::string_view model,
                        const Usage& usage) const {
  using Milliseconds = std::chrono::duration<double, std::milli>;
  const TimePoint now = std::chrono::steady_clock::now();
  // Nothing is heard of a request before its first token, so until then it counts as queued.
  const RequestTimes first = first_token_.value_or(RequestTimes{arrival_, now, now});
  const TimePoint last = first_token_ ? last_token_ : now;
  LogRequest("request", {{"id", id},
                         {"request_id", request_id},
                         {"model", model},
                         {"outcome", Ending()},
                         {"choices", int64_t{num_choices_}},
                         {"prompt_tokens", usage.prompt_tokens},
                         {"cached_tokens", usage.cached_tokens},
                         {"completion_tokens", usage.completion_tokens},
                         {"queue_ms", Milliseconds(first.scheduled - first.submitted).count()},
                         {"prefill_ms", Milliseconds(first.event - first.scheduled).count()},
                         {"decode_ms", Milliseconds(last - first.event).count()},
                         {"total_ms", Milliseconds(now - arrival_).count()}});
}

std::string_view RequestRecord::Ending() const {
  if (failure_ == ErrorKind::kOverloaded) return "slow_reader";
  if (failure_ == ErrorKind::kUnavailable) return "shutdown";
  if (failure_) return "error";
  if (num_ended_ < num_choices_) return "abort";
  return reached_length_ ? "length" : "stop";
}

}  // namespace nibble
