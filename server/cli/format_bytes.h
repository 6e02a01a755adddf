// Sizes as people read them: "269.0 MB", "4.52 GB".
#pragma once

#include <spdlog/fmt/fmt.h>

#include <cstdint>
#include <string>

namespace nibble {

inline std::string FormatBytes(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  return value < 1e9 ? fmt::format("{:.1f} MB", value / 1e6)
                     : fmt::format("{:.2f} GB", value / 1e9);
}

}  // namespace nibble
