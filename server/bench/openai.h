// The client's side of OpenAI's API: request bodies, and what the replies say.
#pragma once

#include <string>
#include <string_view>

#include "server/bench/client.h"

namespace nibble::bench {

// The URL of a server's /v1, whether or not `url` ends in it.
std::string ApiRoot(std::string url);

bool IsJsonObject(std::string_view text);

std::string OpenAiRequestBody(const Prompt& prompt, const RequestOptions& options);

// Records one event of a completion or chat stream, and returns whether it says that the reply is
// whole. Throws Error if it reports a failure or is no chunk.
bool RecordOpenAiEvent(std::string_view data, double time, Trace& trace);

// The message of an error body, or else the start of the body.
std::string OpenAiErrorMessage(std::string_view body);

// The first name in a reply from /v1/models; empty if there is none.
std::string FirstOpenAiModel(std::string_view body);

}  // namespace nibble::bench
