#include "server/http/url.h"

#include <algorithm>
#include <charconv>

namespace nibble::http {

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

std::optional<std::string_view> MatchPath(std::string_view pattern, std::string_view path) {
  const size_t open = pattern.find('{');
  if (open == std::string_view::npos) {
    if (path != pattern) return std::nullopt;
    return std::string_view();
  }
  const std::string_view before = pattern.substr(0, open);
  const std::string_view after = pattern.substr(pattern.find('}') + 1);
  const size_t fixed = before.size() + after.size();
  if (path.size() <= fixed || !path.starts_with(before) || !path.ends_with(after)) {
    return std::nullopt;
  }
  const std::string_view argument = path.substr(open, path.size() - fixed);
  if (!after.empty() && argument.find('/') != std::string_view::npos) return std::nullopt;
  return argument;
}

std::vector<std::pair<std::string, std::string>> ParseQuery(std::string_view query) {
  std::vector<std::pair<std::string, std::string>> parameters;
  while (!query.empty()) {
    std::string item(query.substr(0, query.find('&')));
    query.remove_prefix(std::min(item.size() + 1, query.size()));
    if (item.empty()) continue;
    std::replace(item.begin(), item.end(), '+', ' ');
    const size_t equals = item.find('=');
    parameters.emplace_back(
        PercentDecode(item.substr(0, equals)),
        equals == std::string::npos ? "" : PercentDecode(item.substr(equals + 1)));
  }
  return parameters;
}

}  // namespace nibble::http
