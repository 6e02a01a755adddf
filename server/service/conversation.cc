#include "server/service/conversation.h"

#include <nlohmann/json.hpp>
#include <string>

#include "engine/base/error.h"
#include "server/service/json.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

using nlohmann::ordered_json;

// Clients carry arguments as JSON text, but templates expect an object.
ordered_json ToolCallForTemplate(const ToolCall& call, const std::string& field) {
  ordered_json result;
  if (!call.id.empty()) result["id"] = call.id;
  result["type"] = "function";
  result["function"]["name"] = call.name;
  result["function"]["arguments"] =
      call.arguments.empty() ? ordered_json::object()
                             : ParseClientJson(call.arguments, field + ".function.arguments");
  return result;
}

// A template tests whether a key is there, so what the client left empty is left out.
ordered_json MessageForTemplate(const ChatMessage& message, const std::string& field) {
  const std::string role = message.role == "developer" ? "system" : message.role;
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    RefuseField(field + ".role", "must be system, developer, user, assistant or tool");
  }
  ordered_json result;
  result["role"] = role;
  if (message.content) result["content"] = *message.content;
  if (!message.name.empty()) result["name"] = message.name;
  if (!message.reasoning_content.empty()) result["reasoning_content"] = message.reasoning_content;
  if (!message.tool_call_id.empty()) result["tool_call_id"] = message.tool_call_id;
  for (size_t i = 0; i < message.tool_calls.size(); ++i) {
    result["tool_calls"].push_back(ToolCallForTemplate(
        message.tool_calls[i], field + ".tool_calls[" + std::to_string(i) + "]"));
  }
  return result;
}

// An empty container for empty text.
ordered_json ParseContainer(const std::string& text, ordered_json::value_t type,
                            const std::string& field) {
  ordered_json value = text.empty() ? ordered_json(type) : ParseClientJson(text, field);
  if (value.type() != type) {
    RefuseField(field, std::string("must be a JSON ") + ordered_json(type).type_name());
  }
  return value;
}

}  // namespace

RenderedChat RenderConversation(const ChatTemplate& chat_template,
                                const Conversation& conversation) {
  if (conversation.messages.empty()) RefuseField("messages", "must not be empty");
  ordered_json messages = ordered_json::array();
  for (const ChatMessage& message : conversation.messages) {
    const std::string field = "messages[" + std::to_string(messages.size()) + "]";
    messages.push_back(MessageForTemplate(message, field));
  }
  const ordered_json tools =
      ParseContainer(conversation.tools, ordered_json::value_t::array, "tools");
  const ordered_json variables = ParseContainer(
      conversation.chat_template_kwargs, ordered_json::value_t::object, "chat_template_kwargs");
  try {
    return chat_template.Render({.messages = &messages,
                                 .tools = tools.empty() ? nullptr : &tools,
                                 .variables = &variables,
                                 .add_generation_prompt = conversation.add_generation_prompt});
  } catch (const Error& error) {
    throw Error(error.kind(), error.what(), error.field().empty() ? "messages" : error.field());
  }
}

}  // namespace nibble
