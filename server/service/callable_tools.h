// Reads a conversation's tools and its `tool_choice`, to tell which tools a reply may call.
#pragma once

#include <string>
#include <vector>

#include "server/service/request.h"

namespace nibble {

struct CallableTool {
  std::string name;
  std::string schema;  // Of an object, as JSON text.
  bool strict = false;
  std::string field;  // What an error calls the schema.
};

// Throws Error(kInvalidArgument), naming the field.
std::vector<CallableTool> CallableTools(const Conversation& conversation);

}  // namespace nibble
