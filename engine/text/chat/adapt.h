// Rewrites a conversation so that a template prints all of it. What the template handles by itself
// is left alone, and so still gives the prompt of transformers.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "engine/text/chat/dialect.h"

namespace nibble {

// `messages` is an array of objects whose role, content and ids are strings, and whose calls have a
// "function" with a "name" and "arguments". `tools` is an array; it is emptied if it has moved into
// a message. All that is written here is a message's text, so it spells no control token.
void AdaptConversation(const Dialect& dialect, nlohmann::ordered_json& messages,
                       nlohmann::ordered_json& tools);

// The one of those rewritings that adds turns: each call becomes an assistant's message of its own,
// followed by its result. The first keeps the message's other keys.
void SplitParallelCalls(nlohmann::ordered_json& messages);

}  // namespace nibble
