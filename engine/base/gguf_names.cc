#include "engine/base/gguf_names.h"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>
#include <string_view>
#include <system_error>

namespace nibble {
namespace {

constexpr std::string_view kGgufExtension = ".gguf";
constexpr std::string_view kGgufPartEnding = "-#####-of-#####.gguf";
constexpr int kGgufPartDigits = 5;

std::string AsciiLowerCase(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// 0 unless the name is that of a part.
int NumGgufParts(const std::string& name) {
  if (name.size() < kGgufPartEnding.size()) return 0;
  const std::string ending = name.substr(name.size() - kGgufPartEnding.size());
  const auto fits = [](char c, char wanted) {
    return wanted == '#' ? c >= '0' && c <= '9' : c == wanted;
  };
  if (!std::equal(ending.begin(), ending.end(), kGgufPartEnding.begin(), fits)) return 0;
  return std::stoi(ending.substr(kGgufPartEnding.find("of-") + 3));
}

std::string GgufStem(const std::string& name) {
  const std::string_view ending = NumGgufParts(name) > 0 ? kGgufPartEnding : kGgufExtension;
  return name.substr(0, name.size() - ending.size());
}

std::string PaddedPartNumber(int number) {
  const std::string digits = std::to_string(number);
  return std::string(kGgufPartDigits - digits.size(), '0') + digits;
}

std::string GgufPartName(const std::string& name, int number) {
  const int count = NumGgufParts(name);
  if (count == 0) return name;
  return GgufStem(name) + "-" + PaddedPartNumber(number) + "-of-" + PaddedPartNumber(count) +
         ".gguf";
}

// An underscore may begin a word but not end one, for it continues a type's name.
bool HasNameWord(const std::string& name, const std::string& word) {
  const std::string text = "/" + AsciiLowerCase(name) + ".";
  const std::string wanted = AsciiLowerCase(word);
  for (size_t at = text.find(wanted, 1); at < text.size() - wanted.size();
       at = text.find(wanted, at + 1)) {
    const char after = text[at + wanted.size()];
    const bool begins = std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0;
    if (begins && (after == '.' || after == '-')) return true;
  }
  return false;
}

}  // namespace

std::vector<std::string> GgufParts(const std::string& name) {
  std::vector<std::string> parts(std::max(NumGgufParts(name), 1));
  for (int i = 0; i < std::ssize(parts); ++i) parts[i] = GgufPartName(name, i + 1);
  return parts;
}

std::vector<std::string> GgufModelsAmong(const std::vector<std::string>& names) {
  std::set<std::string> models;
  for (const std::string& name : names) {
    const std::string file = AsciiLowerCase(std::filesystem::path(name).filename());
    const bool is_companion = file.find("mmproj") != file.npos || file.starts_with("imatrix") ||
                              file.ends_with(".imatrix.gguf") || file.starts_with('.');
    if (name.ends_with(kGgufExtension) && !is_companion) models.insert(GgufPartName(name, 1));
  }
  return {models.begin(), models.end()};
}

std::vector<std::string> GgufModelsTagged(const std::vector<std::string>& models,
                                          const std::string& tag) {
  const auto is_there = [&](const std::string& name) {
    return std::find(models.begin(), models.end(), name) != models.end();
  };
  if (is_there(tag)) return {tag};
  std::vector<std::string> tagged;
  for (const std::string& model : models) {
    if (NumGgufParts(model) > 0 && is_there(GgufStem(model) + ".gguf")) continue;
    if (HasNameWord(model, tag)) tagged.push_back(model);
  }
  return tagged;
}

bool IsGgufFile(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  if (path.extension() == kGgufExtension) return true;
  std::string magic(4, '\0');
  std::ifstream(path, std::ios::binary).read(magic.data(), std::ssize(magic));
  return magic == "GGUF";
}

}  // namespace nibble
