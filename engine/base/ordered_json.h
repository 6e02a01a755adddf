// Parses JSON from users in time close to linear, keeping the order of keys.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace nibble {

constexpr size_t kMaxJsonDepth = 64;

struct JsonFault {
  std::string problem;         // To follow a name for the text: "is not valid JSON ...".
  std::optional<size_t> byte;  // Of a fault in the syntax, from 1.
};

// Sets `value`, or says why not.
std::optional<JsonFault> ParseOrderedJson(std::string_view text, nlohmann::ordered_json& value);

}  // namespace nibble
