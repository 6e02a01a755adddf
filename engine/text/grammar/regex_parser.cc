#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>

#include "engine/text/grammar/regex.h"

namespace nibble::grammar {
namespace {

Regex RegexOf(Regex::Kind kind, Regex part, Counts counts = {}) {
  Regex regex{.kind = kind, .counts = counts};
  regex.parts.push_back(std::move(part));
  return regex;
}

Regex RegexOf(CharSet set) { return {.kind = Regex::Kind::kSet, .set = std::move(set)}; }

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Budget& budget)
      : pattern_(pattern), rest_(pattern), budget_(budget) {}

  Regex Parse() {
    if (ValidUtf8Size(pattern_) < pattern_.size()) Fail("is not valid UTF-8");
    dot_takes_all_ = Take("(?s)");
    Regex regex = Choice(0);
    if (!rest_.empty()) Fail("has a `)` without a `(`");
    return regex;
  }

 private:
  [[noreturn]] void Fail(const std::string& problem) const {
    Refuse("the pattern " + Quoted(pattern_) + " " + problem);
  }
  [[noreturn]] void Unsupported(const std::string& what) const {
    Fail("uses " + what + ", which cannot be enforced");
  }

  bool Take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t TakeCharacter() {
    if (rest_.empty()) Fail("ends too soon");
    const Utf8Character character = FirstCharacter(rest_);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  std::string_view TakeUpTo(char closer) {
    const size_t size = rest_.find(closer);
    if (size == std::string_view::npos) Fail(std::string("lacks a `") + closer + "`");
    const std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(size + 1);
    return text;
  }

  Regex Choice(int depth) {
    if (depth > kMaxNesting) Fail("nests more than " + std::to_string(kMaxNesting) + " groups");
    Regex choice{.kind = Regex::Kind::kChoice};
    do {
      budget_.Spend(8);
      Regex& sequence = choice.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        sequence.parts.push_back(Repeated(depth));
      }
    } while (Take("|"));
    return choice;
  }

  Regex Repeated(int depth) {
    Regex atom = Atom(depth);
    budget_.Spend(8 + atom.set.ranges().size());
    const std::optional<Counts> counts = Quantifier();
    if (!counts) return atom;
    if (Take("+")) Unsupported("a possessive quantifier");
    Take("?");  // A lazy one matches the same texts.
    if (counts->max < counts->min) Fail("has counts in the wrong order");
    if (counts->max > 1 && atom.HasAssertion()) Unsupported("a repeated anchor or look-ahead");
    return RegexOf(Regex::Kind::kRepeat, std::move(atom), *counts);
  }

  std::optional<Counts> Quantifier() {
    if (Take("*")) return Counts{};
    if (Take("+")) return Counts{.min = 1};
    if (Take("?")) return Counts{.max = 1};
    const std::string_view before = rest_;
    if (!Take("{")) return std::nullopt;
    const std::optional<int> min = Number();
    const std::optional<int> max = Take(",") ? Number() : min;
    if ((min || max) && Take("}")) return Counts{min.value_or(0), max.value_or(kNoLimit)};
    rest_ = before;  // The brace stands for itself.
    return std::nullopt;
  }

  std::optional<int> Number() {
    const size_t size = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    if (size == 0) return std::nullopt;
    int number = kNoLimit - 1;  // Which stands if it is too large.
    std::from_chars(rest_.data(), rest_.data() + size, number);
    rest_.remove_prefix(size);
    return std::min(number, kNoLimit - 1);
  }

  Regex Atom(int depth) {
    if (Quantifier()) Fail("has a quantifier with nothing to repeat");
    if (Take("^") || Take("\\A")) return {.kind = Regex::Kind::kStart};
    if (Take("$") || Take("\\Z") || Take("\\z")) return {.kind = Regex::Kind::kEnd};
    if (Take("(")) return Group(depth + 1);
    if (Take("[")) return RegexOf(Class());
    if (Take(".")) {
      const CharSet line_ends = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return RegexOf(dot_takes_all_ ? CharSet::All() : line_ends.Complement());
    }
    if (Take("\\b") || Take("\\B")) Unsupported("a word boundary");
    if (std::optional<CharSet> set = NamedSet()) return RegexOf(std::move(*set));
    const char32_t code = Literal();
    return RegexOf({{code, code}});
  }

  Regex Group(int depth) {
    std::optional<Regex::Kind> look;
    if (Take("?=")) {
      look = Regex::Kind::kAhead;
    } else if (Take("?!")) {
      look = Regex::Kind::kNotAhead;
    } else if (Take("?<=") || Take("?<!")) {
      Unsupported("a look-behind");
    } else if (Take("?<") || Take("?P<")) {
      TakeUpTo('>');
    } else if (!Take("?:") && rest_.starts_with("?")) {
      Unsupported(Quoted("(" + std::string(rest_.substr(0, 2))));
    }
    Regex inner = Choice(depth);
    if (!Take(")")) Fail("lacks a `)`");
    if (look) return RegexOf(*look, std::move(inner));
    return inner;
  }

  CharSet Class() {
    const bool negated = Take("^");
    std::vector<CharRange> ranges;
    while (!Take("]")) {
      budget_.Spend(2);
      if (rest_.empty()) Fail("lacks a `]`");
      if (rest_.starts_with("[:")) Unsupported("a POSIX class");
      if (const std::optional<CharSet> set = NamedSet()) {
        ranges.insert(ranges.end(), set->ranges().begin(), set->ranges().end());
        continue;
      }
      const char32_t first = Literal();
      const char32_t last = TakeRangeDash() ? Literal() : first;
      if (last < first) Fail("has a range in the wrong order");
      ranges.push_back({first, last});
    }
    const CharSet set(std::move(ranges));
    return negated ? set.Complement() : set;
  }

  // Before `]` or a set, such as \w, a dash stands for itself.
  bool TakeRangeDash() {
    const bool before_set = rest_.size() > 2 && rest_[1] == '\\' &&
                            std::string_view("dDwWsSpP").find(rest_[2]) != std::string_view::npos;
    return !before_set && !rest_.starts_with("-]") && Take("-");
  }

  std::optional<CharSet> NamedSet() {
    if (rest_.size() < 2 || rest_[0] != '\\') return std::nullopt;
    const auto letter = static_cast<unsigned char>(rest_[1]);
    if (std::string_view("dDwWsSpP").find(rest_[1]) == std::string_view::npos) return std::nullopt;
    rest_.remove_prefix(2);
    const CharSet set = SetOfLetter(std::tolower(letter));
    budget_.Spend(8 * set.ranges().size());
    return std::isupper(letter) != 0 ? set.Complement() : set;
  }

  CharSet SetOfLetter(int letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (letter == 's') {
      // Without U+FEFF, which only ECMAScript counts.
      return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
              {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
              {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    }
    if (!Take("{")) Fail("lacks a `{` after `\\p`");
    const std::string_view name = TakeUpTo('}');
    budget_.Spend(1000);
    std::optional<CharSet> category = CharSet::OfCategory(name);
    if (!category) Unsupported("the Unicode property " + Quoted(name));
    return std::move(*category);
  }

  char32_t Literal() {
    if (!Take("\\")) return TakeCharacter();
    const char32_t code = TakeCharacter();
    if (code > 127 || std::isalnum(static_cast<int>(code)) == 0) return code;
    const size_t control = std::string_view("0btnvfr").find(static_cast<char>(code));
    if (control != std::string_view::npos) return U"\0\b\t\n\v\f\r"[control];
    if (code == 'x') return Hexadecimal(2);
    if (code == 'u') return UnicodeEscape();
    if (code == 'k' || code <= '9') Unsupported("a back-reference");
    Unsupported(std::string("the escape `\\") + static_cast<char>(code) + "`");
  }

  char32_t UnicodeEscape() {
    if (Take("{")) return CodeOf(TakeUpTo('}'));
    const char32_t high = Hexadecimal(4);
    const std::string_view before = rest_;
    if (high >> 10 == 0xD800 >> 10 && Take("\\u")) {
      const char32_t low = Hexadecimal(4);
      if (low >> 10 == 0xDC00 >> 10) return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
    }
    rest_ = before;
    return high;
  }

  char32_t Hexadecimal(size_t size) {
    if (rest_.size() < size) Fail("ends too soon");
    const char32_t code = CodeOf(rest_.substr(0, size));
    rest_.remove_prefix(size);
    return code;
  }

  char32_t CodeOf(std::string_view digits) const {
    uint32_t code = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code, 16);
    if (error != std::errc() || end != digits.end() || code > 0x10FFFF) {
      Fail("has a broken character code");
    }
    return code;
  }

  std::string_view pattern_;
  std::string_view rest_;
  Budget& budget_;
  bool dot_takes_all_ = false;
};

}  // namespace

Regex ParseRegex(std::string_view pattern, bool anywhere, Budget& budget) {
  Regex regex = RegexParser(pattern, budget).Parse();
  if (!anywhere) return regex;
  // The match starts at once or later, which is all that a `^` needs to know.
  const Regex any = RegexOf(CharSet::All());
  const Regex rest = RegexOf(Regex::Kind::kRepeat, any);
  Regex choice{.kind = Regex::Kind::kChoice};
  choice.parts.push_back({.parts = {regex, rest}});
  choice.parts.push_back({.parts = {any, rest, std::move(regex), rest}});
  return choice;
}

std::string EscapeRegex(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

}  // namespace nibble::grammar
