// Constraints as terms.
#pragma once

#include "engine/text/grammar/constraint.h"
#include "engine/text/grammar/json_syntax.h"
#include "engine/text/grammar/terms.h"
#include "engine/text/grammar/vocabulary.h"

namespace nibble::grammar {

struct LoweredConstraint {
  Terms terms;  // Frozen.
  TermId start = kNothing;
  StringTerms strings;
};

// Throws Error(kInvalidArgument), with the field of the part at fault.
LoweredConstraint LowerConstraint(const Constraint& constraint, const Vocabulary& vocabulary);

}  // namespace nibble::grammar
