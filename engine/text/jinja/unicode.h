// Characters as Python sees them: decoding, classes and case.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "engine/text/jinja/text.h"

namespace nibble::jinja {

// Decodes the character at `offset` and moves past it. Broken UTF-8 reads as U+FFFD.
char32_t NextCharacter(std::string_view bytes, size_t& offset);
// Decodes the character that ends at `offset` and moves to its start.
char32_t PreviousCharacter(std::string_view bytes, size_t& offset);
void AppendCharacter(char32_t character, std::string& out);

size_t CountCharacters(std::string_view bytes);
// Where character `index` starts; the size, if there are too few.
size_t CharacterOffset(std::string_view bytes, size_t index);

bool IsSpace(char32_t character);
bool IsLetter(char32_t character);
bool IsDigit(char32_t character);
bool IsNumeric(char32_t character);
bool IsAlphanumeric(char32_t character);
bool IsPrintable(char32_t character);

// Whether there is a cased character and all such are of that case.
bool IsLowerCase(std::string_view bytes);
bool IsUpperCase(std::string_view bytes);

// Replaces each character, in order, by what `write` appends for it, which inherits its origin.
Text MapCharacters(const Text& text, const std::function<void(char32_t, std::string&)>& write);

enum class Casing {
  kLower,
  kUpper,
  kCapitalized,
  kTitleMethod,  // str.title: a word starts after any uncased character.
  kTitleFilter,  // Jinja's `title`: a word starts after a space, hyphen or opening bracket.
};

Text ChangeCase(const Text& text, Casing casing);

}  // namespace nibble::jinja
