// Spells a reply as OpenAI's Responses API does, where a block is an output item.
#pragma once

#include <memory>

#include "server/http/blocks/block_reply.h"
#include "server/http/blocks/responses_request.h"

namespace nibble::http {

std::unique_ptr<BlockWriter> MakeResponsesWriter(ResponsesStyle style);

}  // namespace nibble::http
