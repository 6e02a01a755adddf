// Checks on the names that become parts of paths and URLs. They come from the user, the hub or a
// shard index, and none may lead out of the cache.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string_view>

namespace nibble {

inline bool IsHexadecimal(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == text.npos;
}

inline bool IsCommitHash(std::string_view text) { return IsHexadecimal(text, 40); }

// Letters, digits, '_', '-' and '.', of which the last two do not come first.
inline bool IsPlainName(std::string_view name) {
  const auto is_plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= 128 && name[0] != '.' && name[0] != '-' &&
         std::all_of(name.begin(), name.end(), is_plain);
}

// "owner/name" or "name". The cache writes the slash as "--", so a name cannot hold that.
inline bool IsRepositoryName(std::string_view name) {
  const size_t slash = name.find('/');
  return name.find("--") == name.npos && IsPlainName(name.substr(0, slash)) &&
         (slash == name.npos || IsPlainName(name.substr(slash + 1)));
}

// A relative path that only descends.
inline bool IsConfinedPath(std::string_view text) {
  const std::filesystem::path path(text);
  const auto descends = [](const std::filesystem::path& part) {
    return !part.empty() && part != "." && part != "..";
  };
  return !text.empty() && text.find('\0') == text.npos && path.is_relative() &&
         std::all_of(path.begin(), path.end(), descends);
}

}  // namespace nibble
