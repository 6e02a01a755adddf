#include "tests/support/paths.h"

#include <zlib.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <stdexcept>

namespace nibble {

std::optional<std::filesystem::path> PathFromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<std::filesystem::path> RealFilesFolder() {
  return PathFromEnvironment("NIBBLE_TEST_REAL_FILES");
}

std::optional<std::filesystem::path> TestModelFolder() {
  return PathFromEnvironment("NIBBLE_TEST_MODEL");
}

std::string ReadMaybeGzipped(const std::filesystem::path& path) {
  // zlib passes a file without its header through unchanged.
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const int count = gzread(file.get(), buffer.data(), buffer.size())) {
    if (count < 0) throw std::runtime_error("cannot read " + path.string());
    bytes.append(buffer.data(), count);
  }
  return bytes;
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "nibble-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::Write(const std::filesystem::path& name,
                                             std::string_view bytes) const {
  std::filesystem::path path = path_ / name;
  std::filesystem::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + path.string());
  return path;
}

}  // namespace nibble
