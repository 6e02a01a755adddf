// Gathers what the log says about one generation: how it ended, and where its time went.
#pragma once

#include <optional>
#include <string_view>

#include "engine/request.h"
#include "server/service/reply.h"

namespace nibble {

// With several choices, each phase ends when the first choice leaves it; decoding, with the last.
class RequestRecord {
 public:
  using TimePoint = RequestTimes::TimePoint;

  RequestRecord(TimePoint arrival, int num_choices)
      : arrival_(arrival), num_choices_(num_choices) {}

  void NoteToken(const RequestTimes& times, std::optional<ChoiceEnd> end);
  void NoteFailure(ErrorKind kind) { failure_ = kind; }

  void Log(std::string_view id, std::string_view request_id, std::string_view model,
           const Usage& usage) const;

 private:
  std::string_view Ending() const;

  TimePoint arrival_;
  int num_choices_;
  int num_ended_ = 0;
  bool reached_length_ = false;
  std::optional<ErrorKind> failure_;
  std::optional<RequestTimes> first_token_;
  TimePoint last_token_;
};

}  // namespace nibble
