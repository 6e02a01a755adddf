// Turns a prompt into tokens that fit the context, and settles what its reply may hold.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/grammar/compiler.h"
#include "server/service/choice_writer.h"
#include "server/service/conversation.h"
#include "server/service/request.h"

namespace nibble {

// Any number of threads may share one. Failures are thrown as Error.
class PromptEncoder {
 public:
  // The tokenizer must outlive this.
  PromptEncoder(const Tokenizer& tokenizer, const ChatTemplate& chat_template, int vocab_size,
                int max_model_len);

  // Of any length.
  std::vector<int32_t> Tokenize(const Prompt& prompt) const;
  // `prompt` is one of the request's.
  EncodedPrompt Encode(const Prompt& prompt, const GenerateRequest& request) const;

  std::string DescribeToolFormat() const;

 private:
  EncodedPrompt EncodeChat(const Conversation& conversation, const OutputFormat& format) const;
  void RefuseIfFarTooLong(std::string_view text, const char* field) const;
  void RequireFit(std::span<const int32_t> tokens, const char* field) const;

  const Tokenizer& tokenizer_;
  ConversationRenderer renderer_;
  GrammarCompiler compiler_;
  int vocab_size_;
  size_t max_model_len_;
};

}  // namespace nibble
