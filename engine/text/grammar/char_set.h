// Sets of Unicode characters.
#pragma once

#include <compare>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

namespace nibble::grammar {

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;  // Included.

  auto operator<=>(const CharRange&) const = default;
};

// It never holds a surrogate, which UTF-8 cannot spell.
class CharSet {
 public:
  CharSet() = default;
  explicit CharSet(std::vector<CharRange> ranges);  // In any order.
  CharSet(std::initializer_list<CharRange> ranges) : CharSet(std::vector<CharRange>(ranges)) {}

  static CharSet All() { return CharSet().Complement(); }
  // A general category, such as L or Nd.
  static std::optional<CharSet> OfCategory(std::string_view name);

  CharSet Complement() const;
  bool Contains(CharRange range) const;
  bool Overlaps(CharRange range) const;

  const std::vector<CharRange>& ranges() const { return ranges_; }  // Ascending, with gaps between.
  bool operator==(const CharSet& other) const { return ranges_ == other.ranges_; }
  bool operator<(const CharSet& other) const { return ranges_ < other.ranges_; }

 private:
  const CharRange* FirstReaching(char32_t code) const;

  std::vector<CharRange> ranges_;
};

}  // namespace nibble::grammar
