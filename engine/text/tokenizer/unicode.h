// The little that the tokenizer needs to know of UTF-8 and Unicode.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace nibble {

struct Utf8Character {
  enum class Status { kValid, kUnfinished, kInvalid };

  Status status = Status::kInvalid;
  size_t size = 1;  // If not valid, the bytes that one U+FFFD should replace.
  char32_t code = 0;
};

// The character that starts `text`, which is not empty.
Utf8Character FirstCharacter(std::string_view text);

// The character that ends `text`, which is valid and not empty.
Utf8Character LastCharacter(std::string_view text);

// The length of the longest prefix of `text` that is whole, valid characters.
size_t ValidUtf8Size(std::string_view text);

bool IsWhiteSpace(char32_t code);
bool IsWordCharacter(char32_t code);

// Valid `text` in NFC, NFD, NFKC or NFKD.
std::string ToNormalForm(std::string_view text, bool composed, bool compatibility);

}  // namespace nibble
