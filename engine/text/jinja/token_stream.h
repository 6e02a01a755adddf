// The parsers' cursor over a template's tokens.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/text/jinja/lexer.h"
#include "engine/text/jinja/limits.h"

namespace nibble::jinja {

class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  size_t position() const { return position_; }

  // Past the end it stays at the kEnd token.
  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& Take() {
    const Token& token = Peek();
    ++position_;
    return token;
  }

  bool At(TokenKind kind) const { return Peek().kind == kind; }
  // Whether a token is the given name or symbol.
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol) &&
           token.text == word;
  }

  template <typename Wanted>
  bool Accept(Wanted wanted) {
    if (!At(wanted)) return false;
    ++position_;
    return true;
  }

  void Expect(std::string_view word) {
    if (!Accept(word)) FailExpected(std::string("'").append(word).append("'"));
  }
  const Token& Expect(TokenKind kind, std::string_view description) {
    if (!At(kind)) FailExpected(description);
    return Take();
  }

  [[noreturn]] void FailExpected(std::string_view expected) const {
    if (At(TokenKind::kEnd)) Fail("expected ", expected, " before the end of the template");
    Fail("expected ", expected, ", not '", Peek().text, "'");
  }

  // Whether `name` is among the tokens from `begin` up to the cursor.
  bool HasNameSince(size_t begin, std::string_view name) const {
    return std::any_of(tokens_.begin() + begin, tokens_.begin() + position_, [&](const Token& t) {
      return t.kind == TokenKind::kName && t.text == name;
    });
  }

  DepthGuard Nest() { return {nesting_, kMaxNesting, "the template's nesting"}; }

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace nibble::jinja
