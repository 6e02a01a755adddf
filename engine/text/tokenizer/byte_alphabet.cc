#include "engine/text/tokenizer/byte_alphabet.h"

#include <array>
#include <charconv>

#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

// A byte that is a visible Latin-1 character stands for itself. The other 68 take, in order, the
// characters from U+0100 on.
struct ByteAlphabet {
  constexpr ByteAlphabet() {
    bytes.fill(-1);
    char16_t spare = 0x100;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      codes[byte] = visible ? static_cast<char16_t>(byte) : spare++;
      bytes[codes[byte]] = byte;
    }
  }

  std::array<char16_t, 256> codes{};
  std::array<int16_t, 256 + 68> bytes{};  // By code; -1 if outside the alphabet.
};

constexpr ByteAlphabet kByteAlphabet;

}  // namespace

void AppendByteLevelSpelling(std::string_view bytes, std::string& spelling) {
  for (const char byte : bytes) {
    const char16_t code = kByteAlphabet.codes[static_cast<uint8_t>(byte)];
    if (code < 0x80) {
      spelling += static_cast<char>(code);
    } else {
      spelling += static_cast<char>(0xC0 | code >> 6);
      spelling += static_cast<char>(0x80 | (code & 0x3F));
    }
  }
}

std::optional<std::string> ParseByteLevelSpelling(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Utf8Character character = FirstCharacter(spelling);
    if (character.code >= kByteAlphabet.bytes.size() || kByteAlphabet.bytes[character.code] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kByteAlphabet.bytes[character.code]);
    spelling.remove_prefix(character.size);
  }
  return bytes;
}

std::string FallbackSpelling(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  return {'<', '0', 'x', kDigits[byte >> 4], kDigits[byte & 15], '>'};
}

std::optional<uint8_t> ParseFallbackSpelling(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) {
    return std::nullopt;
  }
  uint8_t byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) {
    return std::nullopt;
  }
  return byte;
}

}  // namespace nibble
