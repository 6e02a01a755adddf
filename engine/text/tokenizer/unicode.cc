#include "engine/text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace nibble {
namespace {

int CombiningClass(int32_t code) { return utf8proc_get_property(code)->combining_class; }

std::vector<int32_t> Decompose(std::string_view text, bool compatibility) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> codes;
  codes.reserve(text.size());
  std::array<int32_t, 32> parts{};  // The longest decomposition, of U+FDFA, has 18.
  while (!text.empty()) {
    const Utf8Character character = FirstCharacter(text);
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(character.code), parts.data(),
                                               parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.size);
  }
  return codes;
}

// utf8proc's own ordering takes quadratic time on a long run of marks.
void OrderMarks(std::vector<int32_t>& codes) {
  const auto is_mark = [](int32_t code) { return CombiningClass(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end,
                     [](int32_t a, int32_t b) { return CombiningClass(a) < CombiningClass(b); });
  }
}

void AppendUtf8(std::span<const int32_t> codes, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  for (const int32_t code : codes) {
    text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
  }
}

}  // namespace

Utf8Character FirstCharacter(std::string_view text) {
  using Status = Utf8Character::Status;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {Status::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Status::kInvalid, 1};

  const size_t size = lead < 0xE0 ? 2 : (lead < 0xF0 ? 3 : 4);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t lowest = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  uint8_t highest = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {Status::kUnfinished, i};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < lowest || byte > highest) return {Status::kInvalid, i};
    code = code << 6 | (byte & 0x3F);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Status::kValid, size, code};
}

Utf8Character LastCharacter(std::string_view text) {
  size_t begin = text.size() - 1;
  while (begin > 0 && (text[begin] & 0xC0) == 0x80) --begin;
  return FirstCharacter(text.substr(begin));
}

size_t ValidUtf8Size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Character character = FirstCharacter(text.substr(size));
    if (character.status != Utf8Character::Status::kValid) break;
    size += character.size;
  }
  return size;
}

bool IsWhiteSpace(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsWordCharacter(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  const bool is_joiner = code == 0x200C || code == 0x200D;
  // Lu to Nl are the letters, the marks, the digits and the letter-like numbers.
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || is_joiner;
}

std::string ToNormalForm(std::string_view text, bool composed, bool compatibility) {
  // This Hangul vowel composes with nothing, but utf8proc 2.8 drops it after a syllable.
  constexpr int32_t kJungseongOYae = 0x11A7;
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (composed ? UTF8PROC_COMPOSE : 0));
  std::vector<int32_t> codes = Decompose(text, compatibility);
  OrderMarks(codes);
  std::string result;
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kJungseongOYae);
    const auto count = utf8proc_normalize_utf32(&*begin, end - begin, options);
    AppendUtf8({begin, begin + count}, result);
    begin = end;
  }
  return result;
}

}  // namespace nibble
