#include "engine/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "engine/text/jinja/limits.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";

// Every kind of line ending becomes "\n", and one at the very end is dropped.
std::string NormalizeNewlines(std::string_view source) {
  std::string normal;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") normal += source[i] == '\r' ? '\n' : source[i];
  }
  if (normal.ends_with('\n')) normal.pop_back();
  return normal;
}

bool IsNameCharacter(char32_t character) { return character == '_' || IsAlphanumeric(character); }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(NormalizeNewlines(source)) {}

  std::vector<Token> Run() && {
    for (size_t tag = FindTag(); tag != kNotFound; tag = FindTag()) {
      EmitTextBefore(tag);
      const char opener = source_[tag + 1];
      if (opener == '#') {
        SkipComment();
      } else if (opener == '%' && AcceptWordTag("raw", /*trims_newline=*/false)) {
        ReadRawBlock();
      } else {
        ReadTag(opener == '%');
      }
    }
    if (!rest().empty()) Emit(TokenKind::kText, rest());
    Emit(TokenKind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(offset_); }

  // Counts on from where it last did, so that lexing stays linear.
  int Line() {
    line_ += std::count(source_.begin() + counted_, source_.begin() + offset_, '\n');
    counted_ = offset_;
    return line_;
  }

  [[noreturn]] void FailHere(std::string_view message) {
    Fail(message, " (line ", std::to_string(Line()), ")");
  }

  void Emit(TokenKind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), Line()});
  }

  bool Accept(std::string_view text) {
    if (!rest().starts_with(text)) return false;
    offset_ += text.size();
    return true;
  }

  bool IsOneOf(size_t offset, std::string_view bytes) const {
    return offset < source_.size() && bytes.find(source_[offset]) != kNotFound;
  }

  std::string_view TakeWhile(bool (*matches)(char32_t)) {
    const size_t begin = offset_;
    for (size_t next = begin; next < source_.size() && matches(NextCharacter(source_, next));) {
      offset_ = next;
    }
    return std::string_view(source_).substr(begin, offset_ - begin);
  }

  size_t FindTag() const {
    size_t tag = source_.find('{', offset_);
    while (tag != kNotFound && !IsOneOf(tag + 1, "{%#")) tag = source_.find('{', tag + 1);
    return tag;
  }

  // Emits the text up to the tag at `tag`, less what that tag strips, and moves into the tag.
  void EmitTextBefore(size_t tag) {
    std::string_view text = rest().substr(0, tag - offset_);
    const size_t solid_size = Strip(Text(text), Side::kRight).size();
    if (IsOneOf(tag + 2, "-")) {
      text = text.substr(0, solid_size);
    } else if (!IsOneOf(tag + 2, "+") && source_[tag + 1] != '{') {
      const size_t line_begin = text.rfind('\n') + 1;
      const bool starts_line = line_begin > 0 || offset_ == 0 || source_[offset_ - 1] == '\n';
      if (starts_line && solid_size <= line_begin) text = text.substr(0, line_begin);
    }
    if (!text.empty()) Emit(TokenKind::kText, text);
    offset_ = tag + 2 + IsOneOf(tag + 2, "+-");
  }

  // Moves past `closer`, if it is next, and past the white space that it strips.
  bool AcceptCloser(const std::string& closer, bool trims_newline) {
    if (Accept("-" + closer)) {
      TakeWhile(IsSpace);
      return true;
    }
    if (trims_newline && Accept("+" + closer)) return true;
    if (!Accept(closer)) return false;
    if (trims_newline) Accept("\n");
    return true;
  }

  // Moves past the rest of a block tag if it holds `word` alone.
  bool AcceptWordTag(std::string_view word, bool trims_newline) {
    const size_t begin = offset_;
    TakeWhile(IsSpace);
    const bool has_word = Accept(word);
    TakeWhile(IsSpace);
    if (has_word && AcceptCloser("%}", trims_newline)) return true;
    offset_ = begin;
    return false;
  }

  void SkipComment() {
    const size_t end = source_.find("#}", offset_);
    if (end == kNotFound) FailHere("a comment is not closed");
    offset_ = end - (end > offset_ && IsOneOf(end - 1, "+-"));
    AcceptCloser("#}", /*trims_newline=*/true);
  }

  void ReadRawBlock() {
    const size_t begin = offset_;
    for (size_t tag = source_.find("{%", begin); tag != kNotFound;
         tag = source_.find("{%", tag + 2)) {
      offset_ = tag + 2 + IsOneOf(tag + 2, "+-");
      if (!AcceptWordTag("endraw", /*trims_newline=*/true)) continue;
      const size_t end = std::exchange(offset_, begin);
      EmitTextBefore(tag);
      offset_ = end;
      return;
    }
    offset_ = begin;
    FailHere("a raw block is not closed");
  }

  void ReadTag(bool is_block) {
    const std::string closer = is_block ? "%}" : "}}";
    Emit(is_block ? TokenKind::kBlockBegin : TokenKind::kOutputBegin, is_block ? "{%" : "{{");
    // Within a dict literal "}}" closes dicts, not the tag.
    int open_braces = 0;
    for (TakeWhile(IsSpace); open_braces > 0 || !AcceptCloser(closer, is_block);
         TakeWhile(IsSpace)) {
      if (rest().empty()) FailHere("a tag is not closed");
      open_braces += IsOneOf(offset_, "{") - IsOneOf(offset_, "}");
      ReadToken();
    }
    Emit(is_block ? TokenKind::kBlockEnd : TokenKind::kOutputEnd, closer);
  }

  void ReadToken() {
    if (IsOneOf(offset_, kDecimalDigits)) return ReadNumber();
    if (IsOneOf(offset_, "'\"")) return ReadString();
    if (const std::string_view name = TakeWhile(IsNameCharacter); !name.empty()) {
      return Emit(TokenKind::kName, name);
    }
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (Accept(symbol)) return Emit(TokenKind::kSymbol, symbol);
    }
    const std::string_view character = rest().substr(0, CharacterOffset(rest(), 1));
    if (!IsOneOf(offset_, "+-*/%~[](){}<>=.:|,")) {
      FailHere("unexpected character '" + std::string(character) + "'");
    }
    Emit(TokenKind::kSymbol, character);
    offset_ += character.size();
  }

  void SkipDigits() {
    while (IsOneOf(offset_ + IsOneOf(offset_, "_"), kDecimalDigits)) ++offset_;
  }

  void ReadNumber() {
    const size_t begin = offset_;
    if (IsOneOf(begin, "0") && IsOneOf(begin + 1, "xXoObB")) {
      return Emit(TokenKind::kInteger, TakeWhile(IsNameCharacter));
    }
    SkipDigits();
    const size_t integer_end = offset_;
    // In `x.0.1` both numbers are subscripts.
    if (source_[begin - 1] != '.') {
      if (IsOneOf(offset_ + 1, kDecimalDigits) && Accept(".")) SkipDigits();
      const size_t exponent = offset_ + 1 + IsOneOf(offset_ + 1, "+-");
      if (IsOneOf(offset_, "eE") && IsOneOf(exponent, kDecimalDigits)) {
        offset_ = exponent;
        SkipDigits();
      }
    }
    Emit(offset_ == integer_end ? TokenKind::kInteger : TokenKind::kFloat,
         source_.substr(begin, offset_ - begin));
  }

  void ReadString() {
    const std::string quote(1, source_[offset_++]);
    std::string text;
    while (!Accept(quote)) {
      if (rest().empty()) FailHere("a string is not closed");
      if (Accept("\\")) {
        ReadEscape(text);
      } else {
        text += source_[offset_++];
      }
    }
    Emit(TokenKind::kString, text);
  }

  // Python's escapes. An unknown one keeps its backslash.
  void ReadEscape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (IsOneOf(offset_, kLetters)) {
      text += kMeanings[kLetters.find(source_[offset_++])];
    } else if (IsOneOf(offset_, "01234567")) {
      AppendCharacter(ReadCharacterCode(8, 1, 3), text);
    } else if (IsOneOf(offset_, "xuU")) {
      const int num_digits = 2 << std::string_view("xuU").find(source_[offset_++]);
      AppendCharacter(ReadCharacterCode(16, num_digits, num_digits), text);
    } else if (IsOneOf(offset_, "N")) {
      FailHere("escapes by a character's name are not supported");
    } else if (!Accept("\n")) {
      text += '\\';
    }
  }

  char32_t ReadCharacterCode(int base, int min_digits, int max_digits) {
    const std::string_view digits = rest().substr(0, max_digits);
    uint32_t code = 0;
    const auto size = std::from_chars(digits.begin(), digits.end(), code, base).ptr - digits.data();
    const bool is_surrogate = code >= 0xD800 && code < 0xE000;
    if (size < min_digits || is_surrogate || code > 0x10FFFF) {
      FailHere("a string has an escape that is no character");
    }
    offset_ += size;
    return code;
  }

  const std::string source_;
  size_t offset_ = 0;
  size_t counted_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) { return Lexer(source).Run(); }

}  // namespace nibble::jinja
