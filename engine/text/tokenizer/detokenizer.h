// Turns a stream of tokens into a stream of text, in constant time a token. Every piece returned
// is valid UTF-8: bytes that form no character become U+FFFD.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "engine/text/tokenizer/tokenizer.h"

namespace nibble {

class Detokenizer {
 public:
  // `tokenizer` must outlive this. To continue a text, pass its tokens as `prompt`: a space that
  // starts the continuation is then kept, and a character that the prompt leaves unfinished is
  // completed. With no prompt the tokens are a text of their own, such as a chat reply.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
              std::span<const int32_t> prompt = {});

  // The text that `id` completes; the first bytes of a character wait for the rest. An id outside
  // the vocabulary yields nothing.
  std::string Push(int32_t id);

  // Ends the stream: U+FFFD if it stopped inside a character, or else nothing.
  std::string Flush();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool at_start_ = true;
  std::string unfinished_;
};

}  // namespace nibble
