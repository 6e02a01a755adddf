// The `format`s of strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nibble::grammar {

// A pattern for the format's usual texts, all of which are valid. Nothing for a name that neither
// JSON Schema nor this list knows, which is a mere note. Throws if it cannot be enforced.
std::optional<std::string> PatternOfFormat(std::string_view format);

}  // namespace nibble::grammar
