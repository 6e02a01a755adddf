// Reads the bodies of OpenAI's and vLLM's requests. Unknown keys are ignored; a known option that
// we cannot honour is refused by name, unless its value changes nothing.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/service/request.h"

namespace nibble::http {

enum class Api { kCompletions, kChat };

struct ReplyStyle {
  Api api = Api::kCompletions;
  bool logprobs = false;
  bool has_tools = false;
  bool stream = false;
  bool final_usage = false;       // A last chunk, without choices.
  bool continuous_usage = false;  // In every chunk.
};

struct GenerateCall {
  GenerateRequest request;
  ReplyStyle style;
};

struct TokenizeCall {
  std::string model;
  Prompt prompt;
};

struct DetokenizeCall {
  std::string model;
  std::vector<int32_t> tokens;
};

// These throw Error(kInvalidArgument).
GenerateCall ParseGenerateCall(Api api, std::string_view body);
TokenizeCall ParseTokenizeCall(std::string_view body);
DetokenizeCall ParseDetokenizeCall(std::string_view body);

}  // namespace nibble::http
