// What reading a Responses request and reading a Messages request have in common.
#pragma once

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "server/http/field.h"
#include "server/service/request.h"

namespace nibble::http {

// Turns a series of blocks into messages. Neighbours of one role become one message, since many
// templates want the roles to alternate.
class Transcript {
 public:
  void AddText(const std::string& role, const std::string& text);
  void AddReasoning(const std::string& text);
  void AddCall(ToolCall call);
  void AddResult(const std::string& call_id, const std::string& text);

  std::vector<ChatMessage> Take() { return std::move(messages_); }

 private:
  ChatMessage& Turn(const std::string& role);

  std::vector<ChatMessage> messages_;
};

// Adds a paragraph to `text`, unless it is empty.
void AppendParagraph(std::string& text, const std::string& paragraph);

// The model, the sampling options and vLLM's extensions.
GenerateRequest ReadSharedOptions(const Field& body);

int ReadOutputLimit(const Field& limit);

// Refuses the first of these members that asks for anything: false, 0 and [] do not.
void RefuseMembers(const Field& object, std::initializer_list<const char*> keys,
                   const std::string& reason);

}  // namespace nibble::http
