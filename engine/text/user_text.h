// Reads a text file in the forms that people's editors save one in.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace nibble {

constexpr size_t kMaxUserTextBytes = size_t{256} << 20;

// The file as UTF-8 with "\n" for line ends. It may be UTF-16 or UTF-32 if it starts with a byte
// order mark. Throws Error(kInvalidArgument), which calls it `name`, if it is unreadable, blank,
// too large or not text.
std::string ReadUserText(const std::filesystem::path& path, const std::string& name,
                         size_t max_bytes);

inline std::string ReadUserText(const std::filesystem::path& path) {
  return ReadUserText(path, path.string(), kMaxUserTextBytes);
}

}  // namespace nibble
