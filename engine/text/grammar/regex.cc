// Lowers a regular expression from its end, so that an assertion knows all that follows it.
#include "engine/text/grammar/regex.h"

#include <algorithm>

namespace nibble::grammar {
namespace {

class RegexLowering {
 public:
  enum class Place { kStart, kPastStart, kUnknown };

  RegexLowering(Terms& terms, const std::function<TermId(const CharSet&)>& spell)
      : terms_(terms), spell_(spell) {}

  TermId Lower(const Regex& regex, TermId rest, Place place) {
    switch (regex.kind) {
      case Regex::Kind::kSet:
        return terms_.Then(spell_(regex.set), rest);
      case Regex::Kind::kSequence:
        return LowerSequence(regex.parts, rest, place);
      case Regex::Kind::kChoice: {
        std::vector<TermId> choices;
        choices.reserve(regex.parts.size());
        for (const Regex& part : regex.parts) choices.push_back(Lower(part, rest, place));
        return terms_.AnyOf(choices);
      }
      case Regex::Kind::kRepeat:
        return LowerRepeat(regex, rest, place);
      case Regex::Kind::kStart:
        if (place == Place::kUnknown) Refuse("a pattern's `^` can be enforced only at its start");
        return place == Place::kStart ? rest : kNothing;
      case Regex::Kind::kEnd:
        return terms_[rest].nullable ? kEpsilon : kNothing;
      default: {
        const TermId ahead =
            Lower(regex.parts[0], terms_.Repeat(spell_(CharSet::All()), {}), place);
        return terms_.Both(regex.kind == Regex::Kind::kAhead ? ahead : terms_.Not(ahead), rest);
      }
    }
  }

 private:
  TermId LowerSequence(const std::vector<Regex>& parts, TermId rest, Place place) {
    std::vector<Place> places;
    places.reserve(parts.size());
    for (const Regex& part : parts) {
      places.push_back(place);
      if (part.kind == Regex::Kind::kSet) place = Place::kPastStart;
      if (!part.IsAssertion() && place == Place::kStart) place = Place::kUnknown;
    }
    for (size_t i = parts.size(); i-- > 0;) rest = Lower(parts[i], rest, places[i]);
    return rest;
  }

  TermId LowerRepeat(const Regex& regex, TermId rest, Place place) {
    if (regex.counts.max != 1) {  // The parser has seen that there is no assertion in it.
      return terms_.Then(terms_.Repeat(Lower(regex.parts[0], kEpsilon, place), regex.counts), rest);
    }
    const TermId once = Lower(regex.parts[0], rest, place);
    return regex.counts.min == 0 ? terms_.Either(once, rest) : once;
  }

  Terms& terms_;
  const std::function<TermId(const CharSet&)>& spell_;
};

}  // namespace

bool Regex::HasAssertion() const {
  return IsAssertion() ||
         std::any_of(parts.begin(), parts.end(), std::mem_fn(&Regex::HasAssertion));
}

bool Regex::LooksAhead() const {
  return kind == Kind::kAhead || kind == Kind::kNotAhead ||
         std::any_of(parts.begin(), parts.end(), std::mem_fn(&Regex::LooksAhead));
}

TermId LowerRegex(const Regex& regex, Terms& terms,
                  const std::function<TermId(const CharSet&)>& spell) {
  return RegexLowering(terms, spell).Lower(regex, kEpsilon, RegexLowering::Place::kStart);
}

}  // namespace nibble::grammar
