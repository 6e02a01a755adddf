// Parses JSON that a client sent, keeping the order of keys, which templates can see.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "engine/base/ordered_json.h"

namespace nibble {

// Takes time close to linear in the text. Throws Error(kInvalidArgument) naming `field`, which is
// empty for a whole body.
nlohmann::ordered_json ParseClientJson(std::string_view text, const std::string& field);

// The same for a value that must be an array, or an object. Empty text gives an empty one.
nlohmann::ordered_json ParseClientArray(std::string_view text, const std::string& field);
nlohmann::ordered_json ParseClientObject(std::string_view text, const std::string& field);

}  // namespace nibble
