#include "engine/base/files.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <system_error>

#include "engine/base/error.h"
#include "engine/base/ordered_json.h"

namespace nibble {
namespace {

bool FitsLevels(const nlohmann::json& value, size_t levels) {
  if (!value.is_structured()) return true;
  const auto fits = [levels](const nlohmann::json& item) { return FitsLevels(item, levels - 1); };
  return levels > 0 && std::all_of(value.begin(), value.end(), fits);
}

}  // namespace

// Not through a stream, whose buffer would take a failed read for the end of the file.
std::string ReadTextFile(const std::filesystem::path& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  std::string text;
  std::array<char, 1 << 16> piece;
  while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
    text.append(piece.data(), std::fread(piece.data(), 1, piece.size(), file.get()));
  }
  if (!file || std::ferror(file.get())) {
    const std::string cause = std::generic_category().message(errno);
    throw Error(ErrorKind::kBadModel, "cannot read " + path.string() + ": " + cause);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

nlohmann::json ReadJsonFile(const std::filesystem::path& path) {
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(ReadTextFile(path));
  } catch (const nlohmann::json::exception& error) {
    throw Error(ErrorKind::kBadModel, path.string() + " is not valid JSON: " + error.what());
  }
  if (FitsLevels(value, kMaxJsonDepth)) return value;
  throw Error(ErrorKind::kBadModel,
              path.string() + " nests deeper than " + std::to_string(kMaxJsonDepth) + " levels");
}

}  // namespace nibble
