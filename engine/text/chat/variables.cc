#include "engine/text/chat/variables.h"

#include <algorithm>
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

jinja::Value MessageFromJson(const OrderedJson& message,
                             const std::optional<jinja::Value>& missing_content) {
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
  if (missing_content && !FindField(message, "content")) fields.Set("content", *missing_content);
  return jinja::Value(std::move(fields));
}

}  // namespace

jinja::Dict MakeTemplateVariables(const ChatInput& input,
                                  const std::map<std::string, std::string>& special_tokens,
                                  const std::optional<jinja::Value>& missing_content) {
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
    messages.push_back(MessageFromJson(message, missing_content));
  }
  variables.Set("messages", jinja::Value(std::move(messages)));
  variables.Set("tools", input.tools ? FromJson(*input.tools) : jinja::Value());
  variables.Set("add_generation_prompt", jinja::Value(input.add_generation_prompt));
  return variables;
}

bool HasMessageWithoutContent(const ChatInput& input) {
  return std::any_of(input.messages->begin(), input.messages->end(),
                     [](const OrderedJson& message) { return !FindField(message, "content"); });
}

}  // namespace nibble
