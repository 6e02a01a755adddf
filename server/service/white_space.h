// JSON's white space, for the code that cuts replies and prompts.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace nibble {

constexpr std::string_view kWhiteSpace = " \t\r\n";

inline std::string_view TrimStart(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kWhiteSpace), text.size()));
}

inline std::string_view TrimEnd(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

// Appends `text` to `out`, but for its last white space, which waits in `held` until more follows.
inline void AppendHoldingSpace(std::string_view text, std::string& held, std::string& out) {
  const std::string_view solid = TrimEnd(text);
  if (!solid.empty()) {
    out.append(held).append(solid);
    held.clear();
  }
  held.append(text.substr(solid.size()));
}

}  // namespace nibble
