// Reads the bodies of Anthropic's /v1/messages and /v1/messages/count_tokens.
#pragma once

#include <string>
#include <string_view>

#include "server/service/request.h"

namespace nibble::http {

struct MessagesCall {
  GenerateRequest request;  // Its `max_tokens` is set.
  bool stream = false;
};

struct CountTokensCall {
  std::string model;
  Prompt prompt;
};

// These throw Error(kInvalidArgument).
MessagesCall ParseMessagesCall(std::string_view text);
CountTokensCall ParseCountTokensCall(std::string_view text);

}  // namespace nibble::http
