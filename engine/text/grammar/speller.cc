#include "engine/text/grammar/speller.h"

#include <algorithm>
#include <string>
#include <utility>

namespace nibble::grammar {
namespace {

CharSet Clip(const CharSet& set, const CharSet& bounds) {
  std::vector<CharRange> ranges;
  for (const CharRange bound : bounds.ranges()) {
    for (const CharRange range : set.ranges()) {
      const CharRange shared = {std::max(range.first, bound.first),
                                std::min(range.last, bound.last)};
      if (shared.first <= shared.last) ranges.push_back(shared);
    }
  }
  return CharSet(std::move(ranges));
}

// What follows the backslash: a character outside the surrogates, or a pair of them.
constexpr std::string_view kUnicodeEscape =
    R"(u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})"
    R"(|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))";

}  // namespace

TermId Speller::Character(const CharSet& set) {
  terms_.budget().Spend(4 + set.ranges().size());
  if (const auto found = characters_.find(set); found != characters_.end()) return found->second;
  if (style_ == Style::kPlain) return characters_[set] = Utf8(set);
  const CharSet escaped = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  const TermId bare = Utf8(Clip(set, escaped.Complement()));
  const TermId backslash = terms_.Text("\\");
  return characters_[set] = terms_.Either(bare, terms_.Then(backslash, Escape(set)));
}

TermId Speller::Utf8(const CharSet& set) {
  const TermId by_size[] = {
      Utf8Bytes(set, 0, 0, 0, 128),
      Utf8Bytes(Clip(set, {{0x80, 0x7FF}}), 0, 1, 0xC0, 32),
      Utf8Bytes(Clip(set, {{0x800, 0xFFFF}}), 0, 2, 0xE0, 16),
      Utf8Bytes(Clip(set, {{0x10000, 0x10FFFF}}), 0, 3, 0xF0, 8),
  };
  return terms_.AnyOf(by_size);
}

// One of `count` bytes, each of which picks the next block of characters from `base` on, and then
// the bytes that follow it with six bits each.
TermId Speller::Utf8Bytes(const CharSet& set, char32_t base, int num_following, int first_byte,
                          int count) {
  if (set.ranges().empty()) return kNothing;
  terms_.budget().Spend(count);
  const TermId any_following = terms_.Bytes(ByteSet(~uint64_t{0}) << 0x80);
  const char32_t block_size = char32_t{1} << (6 * num_following);
  const TermId whole_block = terms_.Repeat(any_following, {num_following, num_following});
  std::map<TermId, ByteSet> by_rest;
  for (int i = 0; i < count; ++i) {
    const CharRange block = {base + i * block_size, base + (i + 1) * block_size - 1};
    if (!set.Overlaps(block)) continue;
    const TermId rest = set.Contains(block)
                            ? whole_block
                            : Utf8Bytes(set, block.first, num_following - 1, 0x80, 64);
    by_rest[rest].set(first_byte + i);
  }
  std::vector<TermId> choices;
  choices.reserve(by_rest.size());
  for (const auto& [rest, bytes] : by_rest) {
    choices.push_back(terms_.Then(terms_.Bytes(bytes), rest));
  }
  return terms_.AnyOf(choices);
}

// What may follow a backslash. A restricted character has only the escapes that JSON needs.
TermId Speller::Escape(const CharSet& set) {
  constexpr std::string_view kEscaped = "\"\\/\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  const bool is_any = set == CharSet::All();
  ByteSet letters;
  for (size_t i = 0; i < kEscaped.size(); ++i) {
    const auto code = static_cast<char32_t>(kEscaped[i]);
    letters[kLetters[i]] = set.Contains({code, code}) && (is_any || code != '/');
  }
  std::vector<TermId> choices = {terms_.Bytes(letters)};
  if (is_any) {
    const Regex escape = ParseRegex(kUnicodeEscape, /*anywhere=*/false, terms_.budget());
    choices.push_back(Speller(terms_, Style::kPlain).Spell(escape));
  }
  for (char32_t code = 0; code < 0x20 && !is_any; ++code) {
    if (!set.Contains({code, code})) continue;
    choices.push_back(
        terms_.Text(std::string("u00") + "01"[code / 16] + "0123456789abcdef"[code % 16]));
  }
  return terms_.AnyOf(choices);
}

TermId Speller::Spell(const Regex& regex, Counts length) {
  if (regex.LooksAhead() || length != Counts{}) {
    return Spell(Determinize(regex, terms_.budget()), length);
  }
  return LowerRegex(regex, terms_, [this](const CharSet& set) { return Character(set); });
}

TermId Speller::Spell(const CharDfa& dfa, Counts length) {
  std::vector<Machine::State> states;
  for (const CharState& state : dfa) {
    std::map<int, std::vector<CharRange>> by_next;
    for (const CharState::Edge& edge : state.edges) by_next[edge.next].push_back(edge.range);
    states.push_back({.accepts = state.accepts});
    for (auto& [next, ranges] : by_next) {
      states.back().edges.push_back({Character(CharSet(std::move(ranges))), next});
    }
  }
  return terms_.Run(Machine(std::move(states), length.min, terms_.budget()), length);
}

}  // namespace nibble::grammar
