#include "engine/text/grammar/char_set.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

namespace nibble::grammar {
namespace {

constexpr char32_t kLastCode = 0x10FFFF;
constexpr CharRange kSurrogates = {0xD800, 0xDFFF};

struct CategoryRun {
  CharRange range;
  const char* name;
};

std::vector<CategoryRun> ReadCategories() {
  std::vector<CategoryRun> runs;
  for (char32_t code = 0; code <= kLastCode; ++code) {
    const char* name = utf8proc_category_string(static_cast<int32_t>(code));
    if (runs.empty() || runs.back().name != name) runs.push_back({{code, code}, name});
    runs.back().range.last = code;
  }
  return runs;
}

}  // namespace

CharSet::CharSet(std::vector<CharRange> ranges) {
  std::sort(ranges.begin(), ranges.end());
  std::vector<CharRange> merged;
  for (const CharRange range : ranges) {
    if (merged.empty() || range.first > merged.back().last + 1) merged.push_back(range);
    merged.back().last = std::max(merged.back().last, range.last);
  }
  for (const CharRange range : merged) {
    const CharRange below = {range.first, std::min<char32_t>(range.last, kSurrogates.first - 1)};
    const CharRange above = {std::max<char32_t>(range.first, kSurrogates.last + 1),
                             std::min(range.last, kLastCode)};
    for (const CharRange part : {below, above}) {
      if (part.first <= part.last) ranges_.push_back(part);
    }
  }
}

std::optional<CharSet> CharSet::OfCategory(std::string_view name) {
  static const std::vector<CategoryRun> runs = ReadCategories();
  std::vector<CharRange> ranges;
  for (const CategoryRun& run : runs) {
    if (std::string_view(run.name).starts_with(name)) ranges.push_back(run.range);
  }
  if (name.empty() || ranges.empty()) return std::nullopt;
  return CharSet(std::move(ranges));
}

CharSet CharSet::Complement() const {
  std::vector<CharRange> gaps;
  char32_t next = 0;
  for (const CharRange range : ranges_) {
    if (range.first > next) gaps.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCode) gaps.push_back({next, kLastCode});
  return CharSet(std::move(gaps));
}

const CharRange* CharSet::FirstReaching(char32_t code) const {
  const auto found = std::partition_point(ranges_.begin(), ranges_.end(),
                                          [code](CharRange range) { return range.last < code; });
  return found == ranges_.end() ? nullptr : &*found;
}

bool CharSet::Contains(CharRange range) const {
  const CharRange* found = FirstReaching(range.last);
  return found != nullptr && found->first <= range.first;
}

bool CharSet::Overlaps(CharRange range) const {
  const CharRange* found = FirstReaching(range.first);
  return found != nullptr && found->first <= range.last;
}

}  // namespace nibble::grammar
