#include "engine/text/jinja/unicode.h"

#include <utf8proc.h>

#include <array>

namespace nibble::jinja {
namespace {

constexpr char32_t kReplacementCharacter = 0xFFFD;

bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

bool HasCategory(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= first && category <= last;
}

bool IsCased(char32_t character) {
  return HasCategory(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

bool CasedAreAll(std::string_view bytes, utf8proc_category_t category) {
  bool found = false;
  for (size_t offset = 0; offset < bytes.size();) {
    const char32_t character = NextCharacter(bytes, offset);
    if (!IsCased(character)) continue;
    if (utf8proc_category(character) != category) return false;
    found = true;
  }
  return found;
}

// utf8proc maps case one to one. The letters that become several ("ß" to "SS", a ligature to its
// parts) are those whose case folding has several.
void AppendRaised(char32_t character, bool as_title, std::string& out) {
  std::array<utf8proc_int32_t, 4> parts{};
  utf8proc_ssize_t count =
      utf8proc_decompose_char(character, parts.data(), parts.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count <= 1 || utf8proc_category(character) == UTF8PROC_CATEGORY_LU) {
    parts[0] = character;
    count = 1;
  }
  AppendCharacter(as_title ? utf8proc_totitle(parts[0]) : utf8proc_toupper(parts[0]), out);
  for (int i = 1; i < count; ++i) {
    AppendCharacter(as_title ? parts[i] : utf8proc_toupper(parts[i]), out);
  }
}

void AppendLowered(char32_t character, bool ends_word, std::string& out) {
  if (character == U'\u0130') {
    out += "i\u0307";  // The dot of a dotted capital I stays, as a combining mark.
  } else if (character == U'\u03A3' && ends_word) {
    out += "\u03C2";  // Sigma has a final form.
  } else {
    AppendCharacter(utf8proc_tolower(character), out);
  }
}

bool IsRaised(Casing casing, bool is_first, char32_t previous) {
  switch (casing) {
    case Casing::kLower:
      return false;
    case Casing::kUpper:
      return true;
    case Casing::kCapitalized:
      return is_first;
    case Casing::kTitleMethod:
      return !IsCased(previous);
    case Casing::kTitleFilter:
      return IsSpace(previous) ||
             std::u32string_view(U"-({[<").find(previous) != std::u32string_view::npos;
  }
  return false;
}

}  // namespace

char32_t NextCharacter(std::string_view bytes, size_t& offset) {
  const size_t begin = offset++;
  while (offset < bytes.size() && IsContinuationByte(bytes[offset])) ++offset;
  const auto* start = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data() + begin);
  if (*start < 0x80) return *start;
  utf8proc_int32_t character = 0;
  return utf8proc_iterate(start, offset - begin, &character) > 0 ? character
                                                                 : kReplacementCharacter;
}

char32_t PreviousCharacter(std::string_view bytes, size_t& offset) {
  --offset;
  while (offset > 0 && IsContinuationByte(bytes[offset])) --offset;
  size_t start = offset;
  return NextCharacter(bytes, start);
}

void AppendCharacter(char32_t character, std::string& out) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(character, bytes.data());
  out.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t CountCharacters(std::string_view bytes) {
  size_t count = 0;
  for (size_t i = 0; i < bytes.size(); ++i) count += i == 0 || !IsContinuationByte(bytes[i]);
  return count;
}

size_t CharacterOffset(std::string_view bytes, size_t index) {
  size_t offset = 0;
  for (; index > 0 && offset < bytes.size(); --index) NextCharacter(bytes, offset);
  return offset;
}

bool IsSpace(char32_t character) {
  const utf8proc_property_t& property = *utf8proc_get_property(character);
  return property.category == UTF8PROC_CATEGORY_ZS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool IsLetter(char32_t character) {
  return HasCategory(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool IsDigit(char32_t character) { return utf8proc_category(character) == UTF8PROC_CATEGORY_ND; }

bool IsNumeric(char32_t character) {
  return HasCategory(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool IsAlphanumeric(char32_t character) { return IsLetter(character) || IsNumeric(character); }

bool IsPrintable(char32_t character) {
  // Letters, marks, numbers, punctuation and symbols.
  return character == ' ' || HasCategory(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool IsLowerCase(std::string_view bytes) { return CasedAreAll(bytes, UTF8PROC_CATEGORY_LL); }

bool IsUpperCase(std::string_view bytes) { return CasedAreAll(bytes, UTF8PROC_CATEGORY_LU); }

Text MapCharacters(const Text& text, const std::function<void(char32_t, std::string&)>& write) {
  TextBuilder result;
  std::string mapped;
  for (const Run& run : text.Runs()) {
    const std::string_view bytes = text.view().substr(0, run.end);
    mapped.clear();
    for (size_t offset = run.begin; offset < run.end;) write(NextCharacter(bytes, offset), mapped);
    result.Append(mapped, run.origin);
  }
  return result.Build();
}

Text ChangeCase(const Text& text, Casing casing) {
  const std::string_view bytes = text.view();
  size_t ahead = 0;
  const auto read_ahead = [&] { return ahead < bytes.size() ? NextCharacter(bytes, ahead) : U' '; };
  read_ahead();
  char32_t previous = ' ';
  bool is_first = true;
  return MapCharacters(text, [&](char32_t character, std::string& out) {
    const char32_t next = read_ahead();
    if (IsRaised(casing, is_first, previous)) {
      AppendRaised(character, casing == Casing::kCapitalized || casing == Casing::kTitleMethod,
                   out);
    } else {
      AppendLowered(character, IsCased(previous) && !IsCased(next), out);
    }
    previous = character;
    is_first = false;
  });
}

}  // namespace nibble::jinja
