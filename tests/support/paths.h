// Where tests find files from outside the repository, and where they put their own.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace nibble {

// The path that an environment variable holds; nothing when it is unset or empty.
std::optional<std::filesystem::path> PathFromEnvironment(const char* variable);

// NIBBLE_TEST_REAL_FILES: a folder with the configs/, templates/ and tokenizers/ of real models.
std::optional<std::filesystem::path> RealFilesFolder();

// NIBBLE_TEST_MODEL: the folder of SmolLM2-135M-Instruct.
std::optional<std::filesystem::path> TestModelFolder();

// The file's bytes, unpacked if it is gzipped. Throws if it cannot be read.
std::string ReadMaybeGzipped(const std::filesystem::path& path);

// A new, empty folder that is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

  // Writes a file under the folder, making its parents, and returns its path.
  std::filesystem::path Write(const std::filesystem::path& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace nibble
