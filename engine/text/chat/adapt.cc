#include "engine/text/chat/adapt.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

namespace nibble {
namespace {

using nlohmann::ordered_json;

bool HasRole(const ordered_json& message, const char* role) { return message.at("role") == role; }

// With a space after each comma and colon, as models have seen it from Python.
std::string SpacedJson(const ordered_json& value) {
  if (!value.is_structured()) {
    return value.dump(-1, ' ', false, ordered_json::error_handler_t::replace);
  }
  std::string text;
  for (const auto& [key, member] : value.items()) {
    if (!text.empty()) text += ", ";
    if (value.is_object()) text.append(SpacedJson(key)).append(": ");
    text += SpacedJson(member);
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

void AppendContent(ordered_json& message, const char* separator, const std::string& text) {
  if (!message.contains("content")) message["content"] = "";
  auto& content = message["content"].get_ref<std::string&>();
  content.append(content.empty() || text.empty() ? "" : separator).append(text);
}

// The message that instructions belong in, which is made if there is none.
ordered_json& LeadingSystemMessage(ordered_json& messages) {
  if (!HasRole(messages.front(), "system")) {
    messages.insert(messages.begin(), ordered_json{{"role", "system"}, {"content", ""}});
  }
  return messages.front();
}

void MergeSystemMessages(ordered_json& messages) {
  const auto is_system = [](const ordered_json& message) { return HasRole(message, "system"); };
  if (std::none_of(messages.begin() + 1, messages.end(), is_system)) return;
  ordered_json merged = ordered_json::array();
  merged.push_back({{"role", "system"}});
  for (ordered_json& message : messages) {
    if (is_system(message)) {
      AppendContent(merged.front(), "\n\n", message.value("content", ""));
    } else {
      merged.push_back(std::move(message));
    }
  }
  messages = std::move(merged);
}

void GiveSystemMessageToUser(ordered_json& messages) {
  messages.front()["role"] = "user";
  if (messages.size() == 1 || !HasRole(messages[1], "user")) return;
  AppendContent(messages.front(), "\n\n", messages[1].value("content", ""));
  messages.erase(1);
}

// Equal ids stay equal, so a result still names its call.
std::string NineCharacterId(const std::string& id) {
  constexpr std::string_view kDigits =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  if (id.size() == 9 && id.find_first_not_of(kDigits) == std::string::npos) return id;
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
  for (const char byte : id) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  std::string result;
  for (; result.size() < 9; hash /= kDigits.size()) result += kDigits[hash % kDigits.size()];
  return result;
}

void ShortenIds(ordered_json& messages) {
  for (ordered_json& message : messages) {
    if (HasRole(message, "tool")) {
      message["tool_call_id"] = NineCharacterId(message.value("tool_call_id", ""));
    }
    if (!message.contains("tool_calls")) continue;
    for (ordered_json& call : message["tool_calls"]) {
      call["id"] = NineCharacterId(call.value("id", ""));
    }
  }
}

std::string WriteCalls(const CallFormat& format, const ordered_json& calls) {
  const bool is_list = format.grouping == CallFormat::Grouping::kList;
  const std::string open = std::string(format.open) + (is_list ? "[" : "\n");
  const std::string close = (is_list ? "]" : "\n") + std::string(format.close);
  const std::string between = is_list ? ", " : close + "\n" + open;
  std::string text;
  for (const ordered_json& call : calls) {
    const ordered_json& function = call.at("function");
    text += text.empty() ? open : between;
    text += SpacedJson({{"name", function.at("name")},
                        {std::string(format.arguments_key), function.at("arguments")}});
  }
  return text + close;
}

// Calls become the assistant's text and results the user's. Turns of one role that then meet are
// joined, for the templates that want roles to alternate.
void WriteExchangesAsText(const CallFormat& format, ordered_json& messages) {
  ordered_json written = ordered_json::array();
  bool last_was_rewritten = false;
  for (ordered_json& message : messages) {
    const bool rewrite = HasRole(message, "tool") || message.contains("tool_calls");
    if (HasRole(message, "tool")) {
      message = {{"role", "user"},
                 {"content", "The tool returned:\n" + message.value("content", "")}};
    } else if (rewrite) {
      AppendContent(message, "\n", WriteCalls(format, message["tool_calls"]));
      message.erase("tool_calls");
    }
    const bool follows_its_role = !written.empty() && written.back()["role"] == message["role"];
    if (follows_its_role && (rewrite || last_was_rewritten)) {
      AppendContent(written.back(), "\n", message.value("content", ""));
    } else {
      written.push_back(std::move(message));
    }
    last_was_rewritten = rewrite;
  }
  messages = std::move(written);
}

void CompleteTools(ordered_json& tools) {
  for (ordered_json& tool : tools) {
    if (!tool.contains("function") || !tool["function"].is_object()) continue;
    ordered_json& function = tool["function"];
    if (function["description"].is_null()) function["description"] = "";
    if (function["parameters"].is_null()) {
      function["parameters"] = {{"type", "object"}, {"properties", ordered_json::object()}};
    }
  }
}

// Without the wrapper that OpenAI's API puts around each.
std::string ListFunctions(const ordered_json& tools) {
  ordered_json functions = ordered_json::array();
  for (const ordered_json& tool : tools) {
    functions.push_back(tool.contains("function") ? tool["function"] : tool);
  }
  return SpacedJson(functions);
}

// Results have no tag of their own: SmolLM2 writes any that it is shown in place of <tool_call>.
std::string FallbackPrompt(const ordered_json& tools) {
  return "You have access to these tools:\n<tools>" + ListFunctions(tools) +
         "</tools>\n\n"
         "Use a tool only if the request needs it. To do so, reply in exactly this format:\n"
         "<tool_call>[{\"name\": \"tool_name\", \"arguments\": {\"parameter\": \"value\"}}]"
         "</tool_call>\n"
         "Otherwise, and once a tool has returned its result, answer the user in plain text.";
}

}  // namespace

void SplitParallelCalls(ordered_json& messages) {
  ordered_json split = ordered_json::array();
  for (size_t i = 0; i < messages.size(); ++i) {
    ordered_json turn = std::move(messages[i]);
    if (turn.is_null()) continue;  // A result that has already moved.
    if (!HasRole(turn, "assistant") || !turn.contains("tool_calls")) {
      split.push_back(std::move(turn));
      continue;
    }
    std::multimap<std::string, size_t> results;
    for (size_t j = i + 1; j < messages.size() && HasRole(messages[j], "tool"); ++j) {
      results.emplace(messages[j].value("tool_call_id", ""), j);
    }
    ordered_json calls = std::move(turn["tool_calls"]);
    for (ordered_json& call : calls) {
      const std::string id = call.value("id", "");
      turn["tool_calls"] = ordered_json::array({std::move(call)});
      split.push_back(std::exchange(turn, ordered_json{{"role", "assistant"}}));
      const auto result = results.lower_bound(id);
      if (result == results.end() || result->first != id) continue;
      split.push_back(std::move(messages[result->second]));
      results.erase(result);
    }
  }
  messages = std::move(split);
}

void AdaptConversation(const Dialect& dialect, ordered_json& messages, ordered_json& tools) {
  if (!dialect.prints_later_systems) MergeSystemMessages(messages);
  if (!dialect.prints_calls) {
    WriteExchangesAsText(dialect.calls, messages);
  } else if (!dialect.prints_parallel_calls) {
    SplitParallelCalls(messages);
  }
  if (dialect.calls.has_ids) ShortenIds(messages);
  if (tools.empty()) return;

  switch (dialect.tools) {
    case Dialect::Tools::kVariable:
      if (dialect.needs_whole_tools) CompleteTools(tools);
      return;
    case Dialect::Tools::kInSystemMessage:
      LeadingSystemMessage(messages)["tools"] = ListFunctions(tools);
      break;
    case Dialect::Tools::kNowhere:
      AppendContent(LeadingSystemMessage(messages), "\n\n", FallbackPrompt(tools));
      if (!dialect.prints_system) GiveSystemMessageToUser(messages);
      break;
  }
  tools.clear();
}

}  // namespace nibble
