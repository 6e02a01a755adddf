// Log-probabilities in the forms of OpenAI's two APIs.
#pragma once

#include <span>

#include "server/http/json_text.h"
#include "server/service/service.h"

namespace nibble::http {

void WriteChatLogprobs(std::span<const ScoredToken> scores, const Service& service, JsonText& json);
void WriteCompletionLogprobs(std::span<const ScoredToken> scores, const Service& service,
                             JsonText& json);

}  // namespace nibble::http
