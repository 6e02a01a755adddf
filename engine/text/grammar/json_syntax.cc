#include "engine/text/grammar/json_syntax.h"

namespace nibble::grammar {
namespace {

// Of a value that no schema describes.
constexpr int kMaxFreeNesting = 32;

// Digits are bounded, as white space is, so that a model cannot write them for ever. So is the
// exponent, so that no number is too large for a double.
constexpr std::string_view kInteger = R"(0|-?[1-9]\d{0,19})";
constexpr std::string_view kNumber =
    R"(-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?([01]?\d?\d|2[0-7]\d))?)";
// With more than 15 whole digits, reading a fraction as a double could carry it past a bound.
constexpr std::string_view kRuledNumber =
    R"((?!-0(\.0*)?$)-?((0|[1-9]\d{0,14})(\.\d{1,20})?|[1-9]\d{15,19}))";

}  // namespace

JsonSyntax::JsonSyntax(Terms& terms)
    : terms_(terms),
      plain_(terms, Speller::Style::kPlain),
      escaped_(terms, Speller::Style::kJsonString),
      string_terms_{escaped_.Character(CharSet::All()), terms.Text("\"")},
      space_(Plain(R"( ?|\n[ \t]{0,32})")),
      comma_(terms.Then(terms.Text(","), space_)),
      colon_(Plain(": ?")) {}

TermId JsonSyntax::Plain(std::string_view pattern) {
  return plain_.Spell(ParseRegex(pattern, /*anywhere=*/false, terms_.budget()));
}

TermId JsonSyntax::String(const std::vector<std::string>& patterns, Counts length) {
  for (const std::string& pattern : patterns) terms_.budget().Spend(1 + pattern.size() / 16);
  const auto key = std::pair(patterns, length);
  if (const auto found = strings_.find(key); found != strings_.end()) return found->second;
  const TermId quote = string_terms_.quote;
  return strings_[key] = terms_.Sequence({quote, StringContent(patterns, length), quote});
}

TermId JsonSyntax::StringContent(const std::vector<std::string>& patterns, Counts length) {
  if (patterns.empty()) return terms_.Repeat(string_terms_.character, length);
  Budget& budget = terms_.budget();
  const auto parse = [&](size_t i) { return ParseRegex(patterns[i], /*anywhere=*/true, budget); };
  if (patterns.size() == 1) return escaped_.Spell(parse(0), length);
  CharDfa dfa = Determinize(parse(0), budget);
  for (size_t i = 1; i < patterns.size(); ++i) {
    dfa = Intersect(dfa, Determinize(parse(i), budget), budget);
  }
  return escaped_.Spell(dfa, length);
}

TermId JsonSyntax::Number(bool whole, const std::vector<NumberRule>& rules) {
  const auto key = std::pair(whole, rules);
  if (const auto found = numbers_.find(key); found != numbers_.end()) return found->second;
  if (rules.empty()) return numbers_[key] = Plain(whole ? kInteger : kNumber);
  Budget& budget = terms_.budget();
  CharDfa dfa =
      Determinize(ParseRegex(whole ? kInteger : kRuledNumber, /*anywhere=*/false, budget), budget);
  for (const NumberRule& rule : rules) dfa = Intersect(dfa, NumberDfa(rule, budget), budget);
  return numbers_[key] = plain_.Spell(dfa);
}

TermId JsonSyntax::Enclose(std::string_view open, TermId content, bool may_be_empty,
                           std::string_view close) {
  const TermId closer = terms_.Text(close);
  const TermId filled = terms_.Sequence({content, space_, closer});
  return terms_.Sequence(
      {terms_.Text(open), space_, terms_.Either(filled, may_be_empty ? closer : kNothing)});
}

TermId JsonSyntax::Array(std::span<const TermId> first_items, TermId other_item, Counts size) {
  if (first_items.empty()) first_items = {&other_item, 1};
  const int count = static_cast<int>(first_items.size());
  TermId rest = terms_.Repeat(terms_.Then(comma_, other_item), size.After(count));
  for (int i = count - 1; i > 0; --i) {
    const bool may_close = size.min <= i && i <= size.max;
    rest = terms_.Either(terms_.Sequence({comma_, first_items[i], rest}),
                         may_close ? kEpsilon : kNothing);
  }
  return Enclose("[", terms_.Then(first_items[0], rest), size.min == 0, "]");
}

TermId JsonSyntax::Object(std::span<const Member> listed, const Member& other, int max_others,
                          bool may_be_empty) {
  const auto spell = [&](const Member& member) {
    return terms_.Sequence({member.key, colon_, member.value});
  };
  // From the end: `members` is one or more of those passed, and `may_close` allows none instead.
  const TermId more = terms_.Then(comma_, spell(other));
  TermId members = terms_.Then(spell(other), terms_.Repeat(more, Counts{0, max_others}.After(1)));
  bool may_close = true;
  for (auto member = listed.rbegin(); member != listed.rend(); ++member) {
    const TermId rest =
        terms_.Either(terms_.Then(comma_, members), may_close ? kEpsilon : kNothing);
    members =
        terms_.Either(terms_.Then(spell(*member), rest), member->required ? kNothing : members);
    may_close &= !member->required;
  }
  return Enclose("{", members, may_close && may_be_empty, "}");
}

TermId JsonSyntax::AnyValue() {
  if (any_value_ != kNothing) return any_value_;
  const TermId string = String();
  const TermId scalars[] = {string, Number(/*whole=*/false), Plain("true|false|null")};
  const TermId scalar = terms_.AnyOf(scalars);
  any_value_ = scalar;
  for (int depth = 0; depth < kMaxFreeNesting; ++depth) {
    const TermId values[] = {scalar, Array({}, any_value_, {}),
                             Object({}, {string, any_value_}, kNoLimit)};
    any_value_ = terms_.AnyOf(values);
  }
  return any_value_;
}

}  // namespace nibble::grammar
