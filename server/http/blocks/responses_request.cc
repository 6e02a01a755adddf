#include "server/http/blocks/responses_request.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/http/blocks/block_request.h"
#include "server/http/json_text.h"
#include "server/service/json.h"

namespace nibble::http {
namespace {

// The members of a request that its response repeats, and their defaults.
constexpr std::pair<const char*, const char*> kRepeatedSettings[] = {
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"reasoning", "null"},
    {"temperature", "null"},
    {"text", R"({"format":{"type":"text"}})"},
    {"tool_choice", R"("auto")"},
    {"tools", "[]"},
    {"top_p", "null"},
};

void RefuseResponsesOptions(const Field& body) {
  RefuseMembers(body, {"previous_response_id", "conversation", "prompt", "store", "background"},
                "nothing is stored, so send the whole conversation in `input`");
  RefuseMembers(body, {"context_management", "moderation"}, "leave it out");
  RefuseMembers(body, {"top_logprobs"}, "use /v1/chat/completions");
  for (const Field& wanted : body["include"].Elements()) {
    if (wanted.String().ends_with(".logprobs")) {
      wanted.Refuse("is not supported: use /v1/chat/completions");
    }
  }
  if (const Field truncation = body["truncation"];
      truncation && truncation.String() != "disabled") {
    truncation.Refuse("must be \"disabled\": a prompt is never truncated");
  }
}

// A string, or a list of parts of any kind of text.
std::string TextOfParts(const Field& content) {
  if (content.IsString()) return content.String();
  if (!content.IsArray()) content.Refuse("must be a string or an array of text parts");
  std::string text;
  for (const Field& part : content.Elements()) {
    const std::string type = part["type"].String();
    if (!type.ends_with("text") && type != "refusal") {
      part["type"].Refuse("must be a kind of text: images, audio and files are not supported");
    }
    AppendParagraph(text, part[type == "refusal" ? "refusal" : "text"].String());
  }
  return text;
}

void AddMessageItem(const Field& item, Transcript& transcript) {
  const std::string role = item["role"].String();
  if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
    item["role"].Refuse("must be user, assistant, system or developer");
  }
  transcript.AddText(role == "developer" ? "system" : role, TextOfParts(item["content"]));
}

// Some clients keep only the summary. What is encrypted is another server's.
void AddReasoningItem(const Field& item, Transcript& transcript) {
  std::string text = item["content"] ? TextOfParts(item["content"]) : "";
  if (text.empty() && item["summary"]) text = TextOfParts(item["summary"]);
  transcript.AddReasoning(text);
}

void AddItem(const Field& item, Transcript& transcript) {
  std::string type = "message";
  item["type"].Read(type);
  if (type == "message") {
    AddMessageItem(item, transcript);
  } else if (type == "reasoning") {
    AddReasoningItem(item, transcript);
  } else if (type == "function_call") {
    transcript.AddCall(
        {item["call_id"].String(), FunctionNameOf(item), item["arguments"].String()});
  } else if (type == "custom_tool_call") {
    transcript.AddCall({item["call_id"].String(), FunctionNameOf(item),
                        ArgumentsOfCustomInput(item["input"].String())});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    transcript.AddResult(item["call_id"].String(), TextOfParts(item["output"]));
  } else {
    item["type"].Refuse(
        "must be message, reasoning, function_call, custom_tool_call or a call's output");
  }
}

std::vector<ChatMessage> ParseInput(const Field& body) {
  Transcript transcript;
  std::string instructions;
  body["instructions"].Read(instructions);
  if (!instructions.empty()) transcript.AddText("system", instructions);
  const Field input = body["input"];
  if (input.IsString()) {
    transcript.AddText("user", input.String());
  } else if (input.IsArray()) {
    for (const Field& item : input.Elements()) AddItem(item, transcript);
  } else {
    input.Refuse("must be a string or an array of items");
  }
  std::vector<ChatMessage> messages = transcript.Take();
  if (messages.empty()) input.Refuse("must not be empty");
  return messages;
}

OutputFormat ParseTextFormat(const Field& field) {
  OutputFormat format{.field = "text.format"};
  if (!field) return format;
  const std::string type = field["type"].String();
  if (type == "json_schema") {
    if (!field["schema"]) field["schema"].Refuse("is missing: it must be a JSON schema");
    format.kind = OutputFormat::Kind::kJsonSchema;
    format.source = field["schema"].Dump();
  } else if (type == "json_object") {
    format.kind = OutputFormat::Kind::kJsonObject;
  } else if (type != "text") {
    field["type"].Refuse("must be text, json_object or json_schema");
  }
  return format;
}

std::string RepeatSettings(const Field& body) {
  std::string members;
  for (const auto& [key, fallback] : kRepeatedSettings) {
    JsonText(members).Raw(",").String(key).Raw(":").Raw(body[key] ? body[key].Dump() : fallback);
  }
  return members;
}

}  // namespace

ResponsesCall ParseResponsesCall(std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  RefuseResponsesOptions(body);
  ResponsesCall call{.request = ReadSharedOptions(body)};

  Conversation conversation{.messages = ParseInput(body),
                            .chat_template_kwargs = body["chat_template_kwargs"].Dump()};
  if (const Field effort = body["reasoning"]["effort"]) {
    conversation.thinking = effort.String() != "none";
  }
  call.style = {ParseResponsesTools(body, conversation), RepeatSettings(body)};
  call.request.prompts.emplace_back(std::move(conversation));
  if (const Field limit = body["max_output_tokens"]) {
    call.request.max_tokens = ReadOutputLimit(limit);
  }
  call.request.format = ParseTextFormat(body["text"]["format"]);
  body["stream"].Read(call.stream);
  return call;
}

}  // namespace nibble::http
