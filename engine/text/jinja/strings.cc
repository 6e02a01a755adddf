#include "engine/text/jinja/strings.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <string>

#include "engine/text/jinja/limits.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

void AddPiece(Text piece, std::vector<Text>& pieces) {
  if (pieces.size() >= kMaxListItems) {
    Fail("a string splits into more than ", std::to_string(kMaxListItems), " pieces");
  }
  pieces.push_back(std::move(piece));
}

// The offsets of matches that do not overlap, at most `max_count` of them.
std::vector<size_t> FindAll(std::string_view bytes, std::string_view needle, size_t max_count) {
  std::vector<size_t> matches;
  for (size_t at = Find(bytes, needle); at != kNotFound && matches.size() < max_count;
       at = Find(bytes, needle, at + needle.size())) {
    matches.push_back(at);
  }
  return matches;
}

// The same from the right; the offsets still ascend.
std::vector<size_t> FindAllBackward(std::string_view bytes, std::string_view needle,
                                    size_t max_count) {
  std::vector<size_t> matches = FindAll(std::string(bytes.rbegin(), bytes.rend()),
                                        std::string(needle.rbegin(), needle.rend()), max_count);
  for (size_t& match : matches) match = bytes.size() - match - needle.size();
  std::reverse(matches.begin(), matches.end());
  return matches;
}

std::vector<Text> SplitWords(const Text& text, size_t max_cuts, Side side) {
  const std::string_view bytes = text.view();
  std::vector<Run> words;
  for (size_t offset = 0; offset < bytes.size();) {
    const size_t begin = offset;
    if (IsSpace(NextCharacter(bytes, offset))) continue;
    if (words.empty() || words.back().end != begin) words.push_back({begin, begin});
    words.back().end = offset;
  }
  // What remains after the last cut is one piece, with the white space at its far end.
  if (words.size() > max_cuts && side == Side::kLeft) {
    words.resize(max_cuts + 1);
    words.back().end = bytes.size();
  } else if (words.size() > max_cuts) {
    words.erase(words.begin(), words.end() - max_cuts - 1);
    words.front().begin = 0;
  }
  std::vector<Text> pieces;
  for (const Run& word : words) AddPiece(text.Slice(word.begin, word.end), pieces);
  return pieces;
}

bool IsLineBreak(char32_t character) {
  return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
         character == 0x85 || character == 0x2028 || character == 0x2029;
}

}  // namespace

size_t Find(std::string_view bytes, std::string_view needle, size_t from) {
  // Unlike string_view::find, memmem is linear on any input.
  const void* match =
      memmem(bytes.data() + from, bytes.size() - from, needle.data(), needle.size());
  return match ? static_cast<const char*>(match) - bytes.data() : kNotFound;
}

size_t FindLast(std::string_view bytes, std::string_view needle) {
  const std::vector<size_t> matches = FindAllBackward(bytes, needle, 1);
  return matches.empty() ? kNotFound : matches[0];
}

Text Strip(const Text& text, Side side, const std::optional<Text>& characters) {
  std::set<char32_t> unwanted;
  for (size_t offset = 0; characters && offset < characters->size();) {
    unwanted.insert(NextCharacter(characters->view(), offset));
  }
  const auto is_stripped = [&](char32_t character) {
    return characters ? unwanted.contains(character) : IsSpace(character);
  };
  const std::string_view bytes = text.view();
  size_t begin = 0;
  size_t end = bytes.size();
  for (size_t at = begin; side != Side::kRight && at < end; begin = at) {
    if (!is_stripped(NextCharacter(bytes, at))) break;
  }
  for (size_t at = end; side != Side::kLeft && at > begin; end = at) {
    if (!is_stripped(PreviousCharacter(bytes, at))) break;
  }
  return text.Slice(begin, end);
}

std::vector<Text> Split(const Text& text, const std::optional<Text>& separator, size_t max_cuts,
                        Side side) {
  if (!separator) return SplitWords(text, max_cuts, side);
  if (separator->empty()) Fail("cannot split at an empty separator");
  const auto find = side == Side::kLeft ? FindAll : FindAllBackward;
  std::vector<Text> pieces;
  size_t begin = 0;
  for (const size_t match : find(text.view(), separator->view(), max_cuts)) {
    AddPiece(text.Slice(begin, match), pieces);
    begin = match + separator->size();
  }
  AddPiece(text.Slice(begin, text.size()), pieces);
  return pieces;
}

std::vector<Text> SplitLines(const Text& text, bool keep_ends) {
  const std::string_view bytes = text.view();
  std::vector<Text> lines;
  size_t begin = 0;
  for (size_t offset = 0; offset < bytes.size();) {
    const size_t end = offset;
    if (!IsLineBreak(NextCharacter(bytes, offset))) continue;
    if (bytes.substr(end, 2) == "\r\n") ++offset;
    AddPiece(text.Slice(begin, keep_ends ? offset : end), lines);
    begin = offset;
  }
  if (begin < bytes.size()) AddPiece(text.Slice(begin, bytes.size()), lines);
  return lines;
}

std::vector<Text> SplitCharacters(const Text& text) {
  std::vector<Text> characters;
  for (size_t offset = 0; offset < text.size();) {
    const size_t begin = offset;
    NextCharacter(text.view(), offset);
    AddPiece(text.Slice(begin, offset), characters);
  }
  return characters;
}

Text Join(const std::vector<Text>& pieces, const Text& separator) {
  TextBuilder result;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i > 0) result.Append(separator);
    result.Append(pieces[i]);
  }
  return result.Build();
}

Text Replace(const Text& text, const Text& old_text, const Text& new_text, size_t max_count) {
  TextBuilder result;
  size_t copied = 0;
  size_t from = 0;
  for (size_t count = 0; count < max_count; ++count) {
    const size_t match = Find(text.view(), old_text.view(), from);
    if (match == kNotFound) break;
    result.Append(text.Slice(copied, match));
    result.Append(new_text);
    from = copied = match + old_text.size();
    if (!old_text.empty()) continue;
    // The empty string matches before each character, and at the end.
    if (from == text.size()) break;
    NextCharacter(text.view(), from);
  }
  result.Append(text.Slice(copied, text.size()));
  return result.Build();
}

Text Pad(const Text& text, size_t width, const Text& fill, Side side) {
  const size_t missing = width - std::min(width, CountCharacters(text.view()));
  size_t left = side == Side::kLeft ? missing : 0;
  // str.center puts the odd character on the left when the width is odd.
  if (side == Side::kBoth) left = missing / 2 + (missing & width & 1);
  TextBuilder result;
  result.Repeat(fill, left);
  result.Append(text);
  result.Repeat(fill, missing - left);
  return result.Build();
}

Text EscapeHtml(const Text& text) {
  if (text.is_markup()) return text;
  const auto escape = [](char32_t character, std::string& out) {
    constexpr std::u32string_view kSpecial = U"&<>'\"";
    constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (const size_t index = kSpecial.find(character); index != kNotFound) {
      out += kEntities[index];
    } else {
      AppendCharacter(character, out);
    }
  };
  return MapCharacters(text, escape).WithMarkup(true);
}

}  // namespace nibble::jinja
