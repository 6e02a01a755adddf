// Answers with a generation in OpenAI's forms: one JSON object, or a server-sent event a token.
#pragma once

#include <memory>

#include "server/http/openai_request.h"
#include "server/http/wire/message.h"
#include "server/service/service.h"

namespace nibble::http {

std::unique_ptr<Responder> RespondWith(std::unique_ptr<Generation> generation,
                                       const ReplyStyle& style, const Service& service);

}  // namespace nibble::http
