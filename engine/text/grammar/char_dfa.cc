#include "engine/text/grammar/char_dfa.h"

#include <algorithm>
#include <set>
#include <utility>

namespace nibble::grammar {
namespace {

// A range of characters, and the letter that stands for all that a pattern cannot tell from them.
struct LetterRange {
  CharRange range;
  int letter = 0;
};

void CollectSets(const Regex& regex, std::set<CharSet>& sets) {
  if (regex.kind == Regex::Kind::kSet) sets.insert(regex.set);
  for (const Regex& part : regex.parts) CollectSets(part, sets);
}

std::vector<LetterRange> AlphabetOf(const Regex& regex, Budget& budget) {
  const CharSet all = CharSet::All();
  std::set<CharSet> sets = {all};
  CollectSets(regex, sets);
  std::set<char32_t> cuts;
  for (const CharSet& set : sets) {
    for (const CharRange range : set.ranges()) cuts.insert({range.first, range.last + 1});
  }
  budget.Spend(cuts.size() * sets.size());
  std::map<std::vector<bool>, int> letters;
  std::vector<LetterRange> alphabet;
  for (auto cut = cuts.begin(); std::next(cut) != cuts.end(); ++cut) {
    const CharRange range = {*cut, *std::next(cut) - 1};
    if (!all.Contains(range)) continue;
    std::vector<bool> memberships;
    memberships.reserve(sets.size());
    for (const CharSet& set : sets) memberships.push_back(set.Contains(range));
    const auto entry = letters.try_emplace(memberships, static_cast<int>(letters.size())).first;
    alphabet.push_back({range, entry->second});
  }
  if (letters.size() > 256) Refuse("a pattern tells more than 256 kinds of character apart");
  return alphabet;
}

// The bytes of `terms` stand for letters.
CharDfa DeterminizeIn(Terms& terms, const Regex& regex) {
  const std::vector<LetterRange> alphabet = AlphabetOf(regex, terms.budget());
  const TermId start = LowerRegex(regex, terms, [&](const CharSet& set) {
    terms.budget().Spend(alphabet.size());
    ByteSet letters;
    for (const LetterRange& each : alphabet) letters[each.letter] = set.Contains(each.range);
    return terms.Bytes(letters);
  });
  return Explore(start, terms.budget(), [&](TermId term, const auto& add) {
    std::vector<TermId> derivatives;  // Letters are numbered as they first appear.
    terms.budget().Spend(alphabet.size() / 8);
    for (const LetterRange& each : alphabet) {
      if (each.letter == std::ssize(derivatives)) {
        derivatives.push_back(terms.Derive(term, each.letter));
      }
      if (derivatives[each.letter] != kNothing) add(each.range, derivatives[each.letter]);
    }
    return terms[term].nullable;
  });
}

}  // namespace

CharDfa Determinize(const Regex& regex, Budget& budget) {
  Terms terms;
  terms.budget() = budget;
  try {
    CharDfa dfa = DeterminizeIn(terms, regex);
    budget = terms.budget();
    return dfa;
  } catch (const Error&) {
    budget = terms.budget();
    throw;
  }
}

CharDfa Intersect(const CharDfa& first, const CharDfa& second, Budget& budget) {
  return Explore(std::pair(0, 0), budget, [&](std::pair<int, int> state, const auto& add) {
    const CharState& one = first[state.first];
    const CharState& other = second[state.second];
    budget.Spend((one.edges.size() + other.edges.size()) / 8);
    for (auto a = one.edges.begin(), b = other.edges.begin();
         a != one.edges.end() && b != other.edges.end();) {
      const CharRange shared = {std::max(a->range.first, b->range.first),
                                std::min(a->range.last, b->range.last)};
      if (shared.first <= shared.last) add(shared, std::pair(a->next, b->next));
      ++(a->range.last < b->range.last ? a : b);
    }
    return one.accepts && other.accepts;
  });
}

}  // namespace nibble::grammar
