#include "server/service/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "engine/base/error.h"
#include "engine/text/chat/adapt.h"
#include "server/service/json.h"
#include "server/service/validate.h"
#include "server/service/white_space.h"

namespace nibble {
namespace {

using nlohmann::ordered_json;

// Clients carry arguments as JSON text, but templates expect an object. A call that the token limit
// cut short comes back with every later request, so it is shown as text rather than refused.
ordered_json ArgumentsForTemplate(const std::string& text, bool is_past, const std::string& field) {
  if (text.empty()) return ordered_json::object();
  try {
    return ParseClientJson(text, field);
  } catch (const Error&) {
    if (is_past && text.front() == '{') return text;
    throw;
  }
}

ordered_json ToolCallForTemplate(const ToolCall& call, bool is_past, const std::string& field) {
  ordered_json result;
  if (!call.id.empty()) result["id"] = call.id;
  result["type"] = "function";
  result["function"]["name"] = call.name;
  result["function"]["arguments"] =
      ArgumentsForTemplate(call.arguments, is_past, field + ".function.arguments");
  return result;
}

// A template tests whether a key is there, so what the client left empty is left out.
ordered_json MessageForTemplate(const ChatMessage& message, bool is_past,
                                const std::string& field) {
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
        message.tool_calls[i], is_past, field + ".tool_calls[" + std::to_string(i) + "]"));
  }
  return result;
}

ordered_json MessagesForTemplate(const std::vector<ChatMessage>& given) {
  if (given.empty()) RefuseField("messages", "must not be empty");
  ordered_json messages = ordered_json::array();
  for (const ChatMessage& message : given) {
    const std::string field = "messages[" + std::to_string(messages.size()) + "]";
    messages.push_back(MessageForTemplate(message, &message != &given.back(), field));
  }
  return messages;
}

// To leave the last message open, this is put after its content and the prompt is cut there. The
// space shows whether the template trims content, in which case transformers trims the prompt.
constexpr std::string_view kOpenEnd = "NIBBLE_CONTINUES_HERE ";

void MarkOpenEnd(ordered_json& message) {
  if (!message.contains("content") || message.contains("tool_calls") || message["role"] == "tool") {
    RefuseField("continue_final_message", "needs a last message of text, without tool calls");
  }
  message["content"].get_ref<std::string&>() += kOpenEnd;
}

void CutAtOpenEnd(RenderedChat& chat) {
  size_t end = chat.text.rfind(kOpenEnd.substr(0, kOpenEnd.size() - 1));
  if (end == std::string::npos) {
    RefuseField("continue_final_message", "needs a template that prints the last message");
  }
  if (chat.text.compare(end, kOpenEnd.size(), kOpenEnd) != 0) {
    end = TrimEnd(std::string_view(chat.text).substr(0, end)).size();
  }
  chat.text.resize(end);
  std::erase_if(chat.data_ranges, [end](ByteRange range) { return range.begin >= end; });
  for (ByteRange& range : chat.data_ranges) range.end = std::min(range.end, end);
}

Thinking ThinkingAfterPrefill(std::string_view prefill) {
  const size_t open = prefill.rfind(kThinkOpen);
  const bool is_open =
      open != std::string_view::npos && prefill.find(kThinkClose, open) == std::string_view::npos;
  return is_open ? Thinking::kBegun : Thinking::kNever;
}

// Only the template's own text counts: a message may end in a tag too.
Thinking ThinkingAfterPrompt(const RenderedChat& chat) {
  const size_t own_begin = chat.data_ranges.empty() ? 0 : chat.data_ranges.back().end;
  const std::string_view tail = TrimEnd(std::string_view(chat.text).substr(own_begin));
  if (tail.ends_with(kThinkOpen)) return Thinking::kBegun;
  return tail.ends_with(kThinkClose) ? Thinking::kNever : Thinking::kOptional;
}

}  // namespace

ConversationRenderer::ConversationRenderer(const ChatTemplate& chat_template)
    : template_(chat_template),
      with_tools_(ProbeDialect(chat_template, /*has_tools=*/true)),
      without_tools_(ProbeDialect(chat_template, /*has_tools=*/false)) {}

ChatPrompt ConversationRenderer::Render(const Conversation& conversation) const {
  ordered_json messages = MessagesForTemplate(conversation.messages);
  ordered_json tools = ParseClientArray(conversation.tools, "tools");
  // A model that is shown tools which it may not call writes its calls as text.
  if (conversation.tool_choice.mode == ToolChoice::Mode::kNone) tools.clear();
  ordered_json variables =
      ParseClientObject(conversation.chat_template_kwargs, "chat_template_kwargs");
  if (conversation.thinking) variables.emplace("enable_thinking", *conversation.thinking);
  const bool continues = conversation.continue_final_message;
  if (continues) MarkOpenEnd(messages.back());
  AdaptConversation(dialect(!tools.empty()), messages, tools);

  ChatPrompt prompt;
  try {
    prompt.rendered = template_.Render(
        {.messages = &messages,
         .tools = tools.empty() ? nullptr : &tools,
         .variables = &variables,
         .add_generation_prompt = conversation.add_generation_prompt && !continues});
  } catch (const Error& error) {
    throw Error(error.kind(), error.what(), error.field().empty() ? "messages" : error.field());
  }
  if (continues) {
    CutAtOpenEnd(prompt.rendered);
    prompt.thinking = ThinkingAfterPrefill(conversation.messages.back().content.value_or(""));
    return prompt;
  }
  prompt.thinking = ThinkingAfterPrompt(prompt.rendered);
  // DeepSeek's template opens the tag whatever it is told.
  if (prompt.thinking == Thinking::kBegun && !conversation.thinking.value_or(true)) {
    prompt.rendered.text.append("\n").append(kThinkClose).append("\n\n");
    prompt.thinking = Thinking::kNever;
  }
  return prompt;
}

}  // namespace nibble
