#include "engine/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <cstdint>
#include <limits>
#include <string>

#include "engine/base/error.h"

namespace nibble {
namespace {

std::string DescribePcreError(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void RefusePattern(std::string_view regex, const std::string& reason) {
  throw Error(ErrorKind::kBadModel,
              "the pattern " + std::string(regex) + " is not supported: " + reason);
}

// PCRE2's own \s also matches U+180E, which Unicode no longer counts as white space.
std::string TranslateEscape(std::string_view regex, char letter, bool in_class) {
  const std::string white_space = R"(\t-\r\x{85}\p{Z})";
  if (letter == 's') return in_class ? white_space : "[" + white_space + "]";
  if (letter == 'S') return in_class ? R"(\P{White_Space})" : "[^" + white_space + "]";
  if (std::string_view("wWbBhHv").find(letter) != std::string_view::npos) {
    RefusePattern(regex, std::string("it uses \\") + letter);
  }
  return {'\\', letter};
}

std::string TranslateRegex(std::string_view regex) {
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < regex.size(); ++i) {
    const std::string_view rest = regex.substr(i);
    if (rest[0] == '\\' && rest.size() > 1) {
      result += TranslateEscape(regex, regex[++i], in_class);
      continue;
    }
    if (in_class && (rest[0] == '[' || rest.starts_with("&&"))) {
      RefusePattern(regex, "it nests or intersects character classes");
    }
    if (!in_class && std::isdigit(static_cast<uint8_t>(rest[0])) && rest.substr(1, 2) == "}+") {
      RefusePattern(regex, "it repeats a counted repetition");
    }
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    result += rest[0];
  }
  return result;
}

// What a thread needs in order to match, kept so that a match allocates nothing.
struct MatchWorkspace {
  MatchWorkspace() {
    // A long run of spaces is backtracked over once, which the default limit would cut short.
    pcre2_set_match_limit(context.get(), std::numeric_limits<uint32_t>::max());
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }

  template <typename T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  // Address space only: it is touched just by patterns that repeat a group.
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr),
                               pcre2_jit_stack_free};
};

}  // namespace

CompiledPattern::CompiledPattern(const TextPattern& pattern) {
  const std::string source = pattern.is_regex ? TranslateRegex(pattern.text) : pattern.text;
  // \C could end a match inside a character, and the next search does not check its text.
  constexpr uint32_t kRegexOptions = PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  const uint32_t options = PCRE2_UTF | (pattern.is_regex ? kRegexOptions : PCRE2_LITERAL);
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   options, &error, &error_offset, nullptr);
  if (code == nullptr) RefusePattern(pattern.text, DescribePcreError(error));
  code_.reset(code, pcre2_code_free);
  // Where executable memory is forbidden this fails, and PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

std::optional<ByteRange> CompiledPattern::Find(std::string_view text, size_t from) const {
  thread_local const MatchWorkspace workspace;
  if (from >= text.size()) return std::nullopt;
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), from, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY,
                                 workspace.data.get(), workspace.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) {
    throw Error(ErrorKind::kInvalidArgument,
                "the tokenizer cannot split this text: " + DescribePcreError(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(workspace.data.get());
  return ByteRange{bounds[0], bounds[1]};
}

}  // namespace nibble
