// Cuts a template into tokens, with Jinja's white-space control applied: `-` and `+` on a tag, and
// the trim_blocks and lstrip_blocks options that transformers turns on.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nibble::jinja {

enum class TokenKind {
  kText,
  kOutputBegin,
  kOutputEnd,
  kBlockBegin,
  kBlockEnd,
  kName,
  kString,  // With its escapes resolved.
  kInteger,
  kFloat,
  kSymbol,
  kEnd,
};

struct Token {
  TokenKind kind = TokenKind::kEnd;
  std::string text;
  int line = 0;
};

// The last token is kEnd.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace nibble::jinja
