#include "server/http/blocks/messages_request.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/http/blocks/block_request.h"
#include "server/service/json.h"

namespace nibble::http {
namespace {

// Claude Code opens its system prompt with a block that is meant for Anthropic's accounts. It
// differs between conversations, so it would keep all that follows out of the prefix cache.
bool IsBillingBlock(const std::string& text) {
  return text.starts_with("x-anthropic-billing-header:") && text.find('\n') == std::string::npos;
}

std::string TextOfBlock(const Field& block) {
  const std::string type = block["type"].String();
  // What a client's tool search finds. Deferred tools are all in the prompt already.
  if (type == "tool_reference") return "The tool " + block["tool_name"].String() + " is available.";
  if (type != "text") {
    block["type"].Refuse("must be \"text\" here: images and documents are not supported");
  }
  return block["text"].String();
}

// A string, or a list of text blocks.
std::string TextOfBlocks(const Field& content) {
  if (content.IsString()) return content.String();
  std::string text;
  for (const Field& block : content.Elements()) {
    const std::string paragraph = TextOfBlock(block);
    if (!IsBillingBlock(paragraph)) AppendParagraph(text, paragraph);
  }
  return text;
}

void AddAssistantBlock(const Field& block, Transcript& transcript) {
  const std::string type = block["type"].String();
  if (type == "thinking") {
    transcript.AddReasoning(block["thinking"].String());
  } else if (type == "tool_use") {
    transcript.AddCall({block["id"].String(), block["name"].String(), block["input"].Dump()});
  } else if (type != "redacted_thinking") {  // Which only Anthropic can read.
    transcript.AddText("assistant", TextOfBlock(block));
  }
}

void AddToolResult(const Field& block, Transcript& transcript) {
  bool failed = false;
  block["is_error"].Read(failed);
  transcript.AddResult(block["tool_use_id"].String(),
                       (failed ? "Error: " : "") + TextOfBlocks(block["content"]));
}

void AddAnthropicMessage(const Field& message, Transcript& transcript) {
  const std::string role = message["role"].String();
  if (role != "user" && role != "assistant" && role != "system") {
    message["role"].Refuse("must be user, assistant or system");
  }
  const Field content = message["content"];
  if (content.IsString()) return transcript.AddText(role, content.String());
  if (!content.IsArray()) content.Refuse("must be a string or an array of blocks");
  if (content.NumElements() == 0) transcript.AddText(role, "");
  for (const Field& block : content.Elements()) {
    if (role == "assistant") {
      AddAssistantBlock(block, transcript);
    } else if (block["type"].String() == "tool_result") {
      AddToolResult(block, transcript);
    } else {
      transcript.AddText(role, TextOfBlock(block));
    }
  }
}

std::string ParseAnthropicTools(const Field& field) {
  std::vector<Tool> tools;
  for (const Field& entry : field.Elements()) {
    if (entry["type"] && entry["type"].String() != "custom") {
      entry["type"].Refuse("must be \"custom\": Anthropic's own tools are not supported");
    }
    if (!entry["input_schema"]) {
      entry["input_schema"].Refuse("is missing: it must be a JSON schema");
    }
    Tool tool{.name = entry["name"].String(), .parameters = entry["input_schema"].Dump()};
    entry["description"].Read(tool.description);
    entry["strict"].Read(tool.strict);
    tools.push_back(std::move(tool));
  }
  return tools.empty() ? "" : ToolsJson(tools);
}

ToolChoice ParseAnthropicToolChoice(const Field& field) {
  if (!field) return {};
  const std::string type = field["type"].String();
  if (type == "tool") return ToolChoice::Named(field["name"].String());
  if (type == "none") return {.mode = ToolChoice::Mode::kNone};
  if (type != "auto" && type != "any") field["type"].Refuse("must be auto, any, tool or none");
  bool one_call = false;
  field["disable_parallel_tool_use"].Read(one_call);
  return {.mode = type == "any" ? ToolChoice::Mode::kRequired : ToolChoice::Mode::kAuto,
          .parallel = !one_call};
}

Conversation ParseAnthropicConversation(const Field& body) {
  RefuseMembers(body, {"container", "mcp_servers"}, "tools run on the client");
  Transcript transcript;
  if (const std::string system = TextOfBlocks(body["system"]); !system.empty()) {
    transcript.AddText("system", system);
  }
  if (body["messages"].NumElements() == 0) body["messages"].Refuse("must not be empty");
  for (const Field& message : body["messages"].Elements()) AddAnthropicMessage(message, transcript);

  Conversation conversation{.messages = transcript.Take(),
                            .tools = ParseAnthropicTools(body["tools"]),
                            .tool_choice = ParseAnthropicToolChoice(body["tool_choice"]),
                            .chat_template_kwargs = body["chat_template_kwargs"].Dump()};
  if (const Field thinking = body["thinking"]) {
    conversation.thinking = thinking["type"].String() != "disabled";
  }
  // An assistant's text at the end is the start of the reply.
  if (!conversation.messages.empty()) {
    const ChatMessage& last = conversation.messages.back();
    conversation.continue_final_message = last.role == "assistant" && last.tool_calls.empty() &&
                                          last.content && !last.content->empty();
  }
  return conversation;
}

OutputFormat ParseAnthropicFormat(const Field& body) {
  const bool is_beta = static_cast<bool>(body["output_format"]);  // Its earlier name.
  const Field format = is_beta ? body["output_format"] : body["output_config"]["format"];
  if (!format) return {};
  if (format["type"].String() != "json_schema") format["type"].Refuse("must be json_schema");
  if (!format["schema"]) format["schema"].Refuse("is missing: it must be a JSON schema");
  return {.kind = OutputFormat::Kind::kJsonSchema,
          .source = format["schema"].Dump(),
          .field = is_beta ? "output_format" : "output_config.format"};
}

}  // namespace

MessagesCall ParseMessagesCall(std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  MessagesCall call{.request = ReadSharedOptions(body)};
  GenerateRequest& request = call.request;
  request.prompts.emplace_back(ParseAnthropicConversation(body));
  request.max_tokens = ReadOutputLimit(body["max_tokens"]);
  for (const Field& stop : body["stop_sequences"].Elements()) request.stop.push_back(stop.String());
  request.format = ParseAnthropicFormat(body);
  body["stream"].Read(call.stream);
  return call;
}

CountTokensCall ParseCountTokensCall(std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  CountTokensCall call{.prompt = ParseAnthropicConversation(body)};
  body["model"].Read(call.model);
  return call;
}

}  // namespace nibble::http
