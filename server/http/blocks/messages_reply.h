// Spells a reply as Anthropic's Messages API does.
#pragma once

#include <memory>

#include "server/http/blocks/block_reply.h"

namespace nibble::http {

// `max_tokens` is the request's: a reply that is cut short of it has met the end of the context.
std::unique_ptr<BlockWriter> MakeMessagesWriter(int max_tokens);

}  // namespace nibble::http
