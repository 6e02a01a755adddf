// The parts of a request's target: paths with a parameter, escapes and the query.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nibble::http {

// A percent sign that begins no escape stays as it is.
std::string PercentDecode(std::string_view text);

// The part of `path` that stands for the pattern's "{name}", or nothing if the path does not fit.
// At the end of the pattern that may hold slashes, as a model's name does.
std::optional<std::string_view> MatchPath(std::string_view pattern, std::string_view path);

// The names and values of "a=1&b=2", decoded, in their order.
std::vector<std::pair<std::string, std::string>> ParseQuery(std::string_view query);

}  // namespace nibble::http
