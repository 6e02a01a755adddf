// Parses a template's tags into a syntax tree.
#pragma once

#include <string_view>

#include "engine/text/jinja/syntax.h"

namespace nibble::jinja {

// Throws Error(kInvalidArgument), with the line, if the source is malformed.
Body ParseTemplate(std::string_view source);

}  // namespace nibble::jinja
