// Reading numbers as Python's int() and float() do, for literals and for filters.
#pragma once

#include <optional>
#include <string_view>

#include "engine/text/jinja/value.h"

namespace nibble::jinja {

// Base 0 takes the base from a prefix such as "0x". Nothing if malformed or beyond 128 bits.
std::optional<Int> ParseInteger(std::string_view bytes, int base);
std::optional<double> ParseFloat(std::string_view bytes);

}  // namespace nibble::jinja
