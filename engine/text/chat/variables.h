// Turns a conversation into the variables that transformers gives a chat template.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/text/chat/chat_template.h"
#include "engine/text/jinja/value.h"

namespace nibble {

// How messages are shown to a template. The defaults are what transformers does.
struct MessageStyle {
  std::optional<jinja::Value> missing_content;  // For a message whose content is null or absent.
  bool arguments_as_text = false;               // A tool call's arguments are JSON in a string.
};

// As in transformers, a message's null fields are dropped.
jinja::Dict MakeTemplateVariables(const ChatInput& input,
                                  const std::map<std::string, std::string>& special_tokens,
                                  const MessageStyle& style);

// The styles that make a difference to these messages, in the order in which to try them.
std::vector<MessageStyle> StylesToTry(const ChatInput& input);

}  // namespace nibble
