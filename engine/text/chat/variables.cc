#include "engine/text/chat/variables.h"

#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "engine/text/jinja/limits.h"

namespace nibble {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr std::string_view kStandardRoles[] = {"system", "developer", "user",   "assistant",
                                               "tool",   "function",  "ipython"};

jinja::Value DataText(std::string_view bytes) {
  return jinja::Value(jinja::Text(bytes, jinja::Origin::kData));
}

jinja::Value FromJson(const OrderedJson& json, int depth = 0) {
  const jinja::DepthGuard guard(depth, jinja::kMaxNesting, "a value");
  if (json.is_string()) return DataText(json.get_ref<const std::string&>());
  if (json.is_boolean()) return jinja::Value(json.get<bool>());
  if (json.is_number_unsigned()) return jinja::Value::Integer(json.get<uint64_t>());
  if (json.is_number_integer()) return jinja::Value::Integer(json.get<int64_t>());
  if (json.is_number_float()) return jinja::Value(json.get<double>());
  if (json.is_array()) {
    std::vector<jinja::Value> items;
    items.reserve(json.size());
    for (const OrderedJson& item : json) items.push_back(FromJson(item, depth));
    return jinja::Value(std::move(items));
  }
  if (!json.is_object()) return {};
  jinja::Dict dict;
  for (const auto& [key, item] : json.items()) dict.Set(DataText(key), FromJson(item, depth));
  return jinja::Value(std::move(dict));
}

const OrderedJson* FindField(const OrderedJson& message, const char* name) {
  const auto field = message.find(name);
  return field == message.end() || field->is_null() ? nullptr : &*field;
}

const OrderedJson* FindReasoning(const OrderedJson& message) {
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (const OrderedJson* field = FindField(message, name)) return field;
  }
  return nullptr;
}

jinja::Value RoleFromJson(const OrderedJson& role) {
  for (const std::string_view standard : kStandardRoles) {
    if (role.is_string() && role.get_ref<const std::string&>() == standard) {
      return jinja::Value(jinja::Text(standard));
    }
  }
  return FromJson(role);
}

OrderedJson WithArgumentsAsText(OrderedJson calls) {
  const OrderedJson::json_pointer arguments("/function/arguments");
  for (OrderedJson& call : calls) {
    if (!call.contains(arguments) || call[arguments].is_string()) continue;
    call[arguments] = call[arguments].dump();
  }
  return calls;
}

jinja::Value MessageFromJson(const OrderedJson& message, const MessageStyle& style) {
  if (!message.is_object()) jinja::Fail("a message is not an object");
  // Templates read a message's reasoning under either of two names, so transformers fills both.
  const OrderedJson* reasoning = FindReasoning(message);
  jinja::Dict fields;
  if (reasoning) fields.Set("thinking", FromJson(*reasoning));
  for (const auto& [key, field] : message.items()) {
    if (field.is_null()) continue;
    fields.Set(DataText(key), key == "role" ? RoleFromJson(field) : FromJson(field));
  }
  if (reasoning) fields.Set("reasoning_content", FromJson(*reasoning));
  if (style.missing_content && !FindField(message, "content")) {
    fields.Set("content", *style.missing_content);
  }
  if (const OrderedJson* calls = FindField(message, "tool_calls");
      calls && style.arguments_as_text) {
    fields.Set("tool_calls", FromJson(WithArgumentsAsText(*calls)));
  }
  return jinja::Value(std::move(fields));
}

}  // namespace

jinja::Dict MakeTemplateVariables(const ChatInput& input,
                                  const std::map<std::string, std::string>& special_tokens,
                                  const MessageStyle& style) {
  jinja::Dict variables;
  variables.Set("documents", {});
  for (const auto& [name, token] : special_tokens) {
    variables.Set(name, jinja::Value(jinja::Text(token)));
  }
  if (input.variables != nullptr && input.variables->is_object()) {
    for (const auto& [name, value] : input.variables->items()) variables.Set(name, FromJson(value));
  }
  std::vector<jinja::Value> messages;
  messages.reserve(input.messages->size());
  for (const OrderedJson& message : *input.messages) {
    messages.push_back(MessageFromJson(message, style));
  }
  variables.Set("messages", jinja::Value(std::move(messages)));
  variables.Set("tools", input.tools ? FromJson(*input.tools) : jinja::Value());
  variables.Set("add_generation_prompt", jinja::Value(input.add_generation_prompt));
  return variables;
}

// Empty content comes last, since a template may write a turn's calls only if its content is None.
std::vector<MessageStyle> StylesToTry(const ChatInput& input) {
  bool lacks_content = false;
  bool has_calls = false;
  for (const OrderedJson& message : *input.messages) {
    lacks_content |= FindField(message, "content") == nullptr;
    has_calls |= FindField(message, "tool_calls") != nullptr;
  }
  const std::optional<jinja::Value> contents[] = {std::nullopt, jinja::Value(),
                                                  jinja::Value(jinja::Text())};
  std::vector<MessageStyle> styles;
  for (const std::optional<jinja::Value>& content : contents) {
    if (content && !lacks_content) break;
    styles.push_back({content});
    if (has_calls) styles.push_back({content, /*arguments_as_text=*/true});
  }
  return styles;
}

}  // namespace nibble
