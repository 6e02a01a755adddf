#include "engine/base/files.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "engine/base/error.h"

namespace nibble {

std::string ReadTextFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  const int cause = file ? EISDIR : errno;
  if (!file || std::filesystem::is_directory(path)) {
    throw Error(ErrorKind::kBadModel, "cannot read " + path.string() + ": " + std::strerror(cause));
  }
  std::ostringstream bytes;
  bytes << file.rdbuf();
  std::string text = std::move(bytes).str();
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

nlohmann::json ReadJsonFile(const std::filesystem::path& path) {
  try {
    return nlohmann::json::parse(ReadTextFile(path));
  } catch (const nlohmann::json::exception& error) {
    throw Error(ErrorKind::kBadModel, path.string() + " is not valid JSON: " + error.what());
  }
}

}  // namespace nibble
