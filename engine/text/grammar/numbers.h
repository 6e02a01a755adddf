// Automata that hold a number, written in decimal without an exponent, to a bound or a step.
#pragma once

#include <string>

#include "engine/text/grammar/char_dfa.h"

namespace nibble::grammar {

struct NumberRule {
  enum class Kind { kAtLeast, kAbove, kAtMost, kBelow, kMultipleOf };

  Kind kind = Kind::kAtLeast;
  std::string number;  // Without an exponent.

  bool operator<(const NumberRule& other) const {
    return kind != other.kind ? kind < other.kind : number < other.number;
  }
};

// The shortest text without an exponent that reads back as `value`.
std::string DecimalText(double value);

// It is right for well-formed numbers other than negative zero, and accepts some other texts too.
CharDfa NumberDfa(const NumberRule& rule, Budget& budget);

}  // namespace nibble::grammar
