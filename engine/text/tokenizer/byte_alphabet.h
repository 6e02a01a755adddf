// The two ways in which vocabularies spell raw bytes. A byte-level one gives each byte a printable
// character ("Ġ" is a space); one with byte fallback has 256 tokens such as "<0x0A>".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace nibble {

void AppendByteLevelSpelling(std::string_view bytes, std::string& spelling);

// Nothing if `spelling` has a character outside the alphabet.
std::optional<std::string> ParseByteLevelSpelling(std::string_view spelling);

std::string FallbackSpelling(uint8_t byte);
std::optional<uint8_t> ParseFallbackSpelling(std::string_view spelling);

}  // namespace nibble
