#include "engine/text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

bool AdjoinsWord(std::string_view text, ByteRange range) {
  return (range.begin > 0 && IsWordCharacter(LastCharacter(text.substr(0, range.begin)).code)) ||
         (range.end < text.size() && IsWordCharacter(FirstCharacter(text.substr(range.end)).code));
}

// Widens `range` over the white space that `token` swallows, but not to before `floor`.
ByteRange SwallowSpace(const AddedToken& token, std::string_view text, ByteRange range,
                       size_t floor) {
  while (token.lstrip && range.begin > floor) {
    const Utf8Character character = LastCharacter(text.substr(0, range.begin));
    if (!IsWhiteSpace(character.code)) break;
    range.begin -= character.size;
  }
  // A token within the space that the last one swallowed need not cross that space again.
  if (token.rstrip) range.end = std::max(range.end, floor);
  while (token.rstrip && range.end < text.size()) {
    const Utf8Character character = FirstCharacter(text.substr(range.end));
    if (!IsWhiteSpace(character.code)) break;
    range.end += character.size;
  }
  return range;
}

}  // namespace

std::span<const ByteRange> RangesOverlapping(std::span<const ByteRange> ranges, ByteRange part) {
  const auto begin = std::partition_point(ranges.begin(), ranges.end(),
                                          [&](ByteRange range) { return range.end <= part.begin; });
  const auto end = std::partition_point(begin, ranges.end(),
                                        [&](ByteRange range) { return range.begin < part.end; });
  return {begin, end};
}

AddedTokenFinder::AddedTokenFinder(const std::vector<AddedToken>& tokens, bool normalized,
                                   const Normalizer& normalizer) {
  for (const AddedToken& token : tokens) {
    if (token.normalized != normalized) continue;
    Entry entry{token, token.content, {0, token.content.size()}};
    if (normalized) entry.spelling = normalizer.Apply(token.content, {&entry.content, 1});
    if (entry.spelling.empty()) continue;
    first_bytes_.set(static_cast<uint8_t>(entry.spelling[0]));
    entries_.push_back(std::move(entry));
  }
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.spelling < b.spelling; });
}

// The entries that agree with the text so far are neighbours; each byte narrows them down.
const AddedTokenFinder::Entry* AddedTokenFinder::LongestAt(
    std::string_view text, size_t position, std::span<const ByteRange> plain_ranges) const {
  const Entry* longest = nullptr;
  auto begin = entries_.begin();
  auto end = entries_.end();
  for (size_t i = 0; position + i < text.size() && begin != end; ++i) {
    const int wanted = static_cast<uint8_t>(text[position + i]);
    const auto byte_of = [i](const Entry& entry) {
      return i < entry.spelling.size() ? static_cast<uint8_t>(entry.spelling[i]) : -1;
    };
    begin = std::partition_point(begin, end, [&](const Entry& e) { return byte_of(e) < wanted; });
    end = std::partition_point(begin, end, [&](const Entry& e) { return byte_of(e) == wanted; });
    if (begin == end || begin->spelling.size() != i + 1) continue;
    const ByteRange content{position + begin->content.begin, position + begin->content.end};
    if (!begin->token.special || RangesOverlapping(plain_ranges, content).empty()) {
      longest = &*begin;
    }
  }
  return longest;
}

std::vector<AddedTokenFinder::Segment> AddedTokenFinder::Cut(
    std::string_view text, std::span<const ByteRange> plain_ranges) const {
  std::vector<Segment> segments;
  size_t done = 0;
  for (size_t position = 0; position < text.size();) {
    const Entry* entry = first_bytes_[static_cast<uint8_t>(text[position])]
                             ? LongestAt(text, position, plain_ranges)
                             : nullptr;
    if (entry == nullptr) {
      ++position;
      continue;
    }
    const ByteRange spelt{position, position + entry->spelling.size()};
    position = spelt.end;
    if (entry->token.single_word && AdjoinsWord(text, spelt)) continue;
    const ByteRange taken = SwallowSpace(entry->token, text, spelt, done);
    if (done < taken.begin) segments.push_back({{done, taken.begin}, std::nullopt});
    segments.push_back({taken, entry->token.id});
    done = taken.end;
  }
  if (done < text.size()) segments.push_back({{done, text.size()}, std::nullopt});
  return segments;
}

}  // namespace nibble
