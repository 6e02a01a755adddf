// JSON Schemas as terms.
#pragma once

#include <string_view>

#include "engine/text/grammar/json_syntax.h"

namespace nibble::grammar {

// Every text of the term fits the schema, though not every text that fits is in it. Throws Error,
// naming a keyword that cannot be enforced and the property that has it, unless it is `lenient`.
TermId LowerSchema(std::string_view text, bool lenient, Terms& terms, JsonSyntax& syntax);

}  // namespace nibble::grammar
