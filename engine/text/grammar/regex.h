// Regular expressions in the dialect of ECMAScript, which JSON Schema uses, as trees and as terms.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/grammar/char_set.h"
#include "engine/text/grammar/terms.h"

namespace nibble::grammar {

struct Regex {
  enum class Kind { kSet, kSequence, kChoice, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  CharSet set;
  Counts counts;
  std::vector<Regex> parts;

  bool IsAssertion() const { return kind >= Kind::kStart; }
  bool HasAssertion() const;
  bool LooksAhead() const;
};

// The tree matches whole texts: those that the pattern matches whole or, with `anywhere`, in part.
// Throws Error, naming what it does not support.
Regex ParseRegex(std::string_view pattern, bool anywhere, Budget& budget);

// A pattern that matches just this text.
std::string EscapeRegex(std::string_view text);

// `spell` gives the term for one character of a set. A look-ahead brings in Both and Not.
TermId LowerRegex(const Regex& regex, Terms& terms,
                  const std::function<TermId(const CharSet&)>& spell);

}  // namespace nibble::grammar
