// Values as text: Python's `str`, `repr` and `json.dumps`. What is written for a string, escapes
// included, keeps its origin; numbers and punctuation count as the template's.
#pragma once

#include <optional>
#include <string>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

std::string IntegerToString(Int number, int base = 10);
std::string FloatToString(double number);

// Lists share their items, so a small one may print at any length. These charge for what they
// write.
Text ToText(Context& context, const Value& value);
Text ToRepr(Context& context, const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
};

Text ToJson(Context& context, const Value& value, const JsonStyle& style);

}  // namespace nibble::jinja
