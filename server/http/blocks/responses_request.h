// Reads the body of OpenAI's /v1/responses. Nothing is stored, so each request brings its history.
#pragma once

#include <string>
#include <string_view>

#include "server/http/blocks/responses_tools.h"
#include "server/service/request.h"

namespace nibble::http {

// What the reply must know of the request.
struct ResponsesStyle {
  ClientTools tools;
  std::string settings;  // The members that a response repeats, as JSON, each after a comma.
};

struct ResponsesCall {
  GenerateRequest request;
  ResponsesStyle style;
  bool stream = false;
};

// Throws Error(kInvalidArgument).
ResponsesCall ParseResponsesCall(std::string_view text);

}  // namespace nibble::http
