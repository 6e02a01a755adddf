// Reading small files whole. Failures throw Error(kBadModel) and name the file.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace nibble {

// The file's bytes, less a leading UTF-8 byte order mark.
std::string ReadTextFile(const std::filesystem::path& path);

// Refuses more than kMaxJsonDepth levels, since copying or printing a value recurses.
nlohmann::json ReadJsonFile(const std::filesystem::path& path);

}  // namespace nibble
