#include "engine/text/tokenizer/detokenizer.h"

#include <string_view>

#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
                         std::span<const int32_t> prompt)
    : tokenizer_(&tokenizer), skip_special_tokens_(skip_special_tokens) {
  for (const int32_t id : prompt) Push(id);
}

std::string Detokenizer::Push(int32_t id) {
  std::string_view bytes = tokenizer_->TokenBytes(id);
  if (bytes.empty() || (skip_special_tokens_ && tokenizer_->IsSpecial(id))) return {};
  if (at_start_ && tokenizer_->strips_leading_space() && bytes[0] == ' ') bytes.remove_prefix(1);
  at_start_ = false;

  std::string text;
  std::string_view rest = unfinished_.append(bytes);
  while (!rest.empty()) {
    const Utf8Character character = FirstCharacter(rest);
    if (character.status == Utf8Character::Status::kUnfinished) break;
    const bool valid = character.status == Utf8Character::Status::kValid;
    text += valid ? rest.substr(0, character.size) : kReplacementCharacter;
    rest.remove_prefix(character.size);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string Detokenizer::Flush() {
  if (unfinished_.empty()) return {};
  unfinished_.clear();
  return std::string(kReplacementCharacter);
}

}  // namespace nibble
