#include "server/http/blocks/block_request.h"

#include <utility>

namespace nibble::http {

void Transcript::AddText(const std::string& role, const std::string& text) {
  std::optional<std::string>& content = Turn(role).content;
  AppendParagraph(content ? *content : content.emplace(), text);
}

void Transcript::AddReasoning(const std::string& text) {
  if (!text.empty()) AppendParagraph(Turn("assistant").reasoning_content, text);
}

void Transcript::AddCall(ToolCall call) { Turn("assistant").tool_calls.push_back(std::move(call)); }

void Transcript::AddResult(const std::string& call_id, const std::string& text) {
  messages_.push_back({.role = "tool", .content = text, .tool_call_id = call_id});
}

ChatMessage& Transcript::Turn(const std::string& role) {
  if (messages_.empty() || messages_.back().role != role) messages_.push_back({.role = role});
  return messages_.back();
}

void AppendParagraph(std::string& text, const std::string& paragraph) {
  if (!paragraph.empty()) text.append(text.empty() ? "" : "\n\n").append(paragraph);
}

GenerateRequest ReadSharedOptions(const Field& body) {
  GenerateRequest request;
  body["model"].Read(request.model);
  body["temperature"].Read(request.temperature);
  body["top_p"].Read(request.top_p);
  body["top_k"].Read(request.top_k);
  if (const Field seed = body["seed"]) request.seed = seed.Bits();
  body["priority"].Read(request.priority);
  body["cache_salt"].Read(request.cache_salt);
  return request;
}

int ReadOutputLimit(const Field& limit) {
  if (limit.Int() < 1) limit.Refuse("must be at least 1");
  return limit.Int();
}

void RefuseMembers(const Field& object, std::initializer_list<const char*> keys,
                   const std::string& reason) {
  for (const char* key : keys) {
    const Field member = object[key];
    const bool asks_nothing =
        !member || member.Equals("false") || member.Equals("0") || member.Equals("[]");
    if (!asks_nothing) member.Refuse("is not supported: " + reason);
  }
}

}  // namespace nibble::http
