// Python's string algorithms on Text. All keep each byte's origin and take linear time.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/text/jinja/text.h"

namespace nibble::jinja {

constexpr size_t kNotFound = std::string_view::npos;
constexpr size_t kUnlimited = static_cast<size_t>(-1);

enum class Side { kLeft, kRight, kBoth };

// Byte offsets of the first match at or after `from`, and of the last match.
size_t Find(std::string_view bytes, std::string_view needle, size_t from = 0);
size_t FindLast(std::string_view bytes, std::string_view needle);

// Removes any of `characters`, or else white space.
Text Strip(const Text& text, Side side, const std::optional<Text>& characters = std::nullopt);

// Cuts at `separator`, or else at runs of white space, at most `max_cuts` times from `side`.
std::vector<Text> Split(const Text& text, const std::optional<Text>& separator, size_t max_cuts,
                        Side side);
std::vector<Text> SplitLines(const Text& text, bool keep_ends);
std::vector<Text> SplitCharacters(const Text& text);

Text Join(const std::vector<Text>& pieces, const Text& separator);
Text Replace(const Text& text, const Text& old_text, const Text& new_text, size_t max_count);

// Fills `side` up to `width` characters.
Text Pad(const Text& text, size_t width, const Text& fill, Side side);

// Returns markup, and leaves markup as it is.
Text EscapeHtml(const Text& text);

}  // namespace nibble::jinja
