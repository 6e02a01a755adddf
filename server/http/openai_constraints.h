// Reads the options of an OpenAI request that bind its reply: which tools it may call, and the
// format of its text.
#pragma once

#include "server/http/field.h"
#include "server/service/request.h"

namespace nibble::http {

// These take a whole body, and throw Error(kInvalidArgument).
ToolChoice ParseOpenAiToolChoice(const Field& body);
OutputFormat ParseOpenAiFormat(const Field& body);

}  // namespace nibble::http
