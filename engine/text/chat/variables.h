// Turns a conversation into the variables that transformers gives a chat template.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "engine/text/chat/chat_template.h"
#include "engine/text/jinja/value.h"

namespace nibble {

// As in transformers, a message's null fields are dropped. One that is then without content gets
// `missing_content`, if that is given.
jinja::Dict MakeTemplateVariables(const ChatInput& input,
                                  const std::map<std::string, std::string>& special_tokens,
                                  const std::optional<jinja::Value>& missing_content);

bool HasMessageWithoutContent(const ChatInput& input);

}  // namespace nibble
