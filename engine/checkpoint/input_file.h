// A large file that several threads read at once. Positioned reads are as fast as copying from a
// mapping, leave none of the file's pages in the process, and turn an I/O fault into an error.
#pragma once

#include <cstddef>
#include <filesystem>

namespace nibble {

// Failures throw Error(kBadModel) and name the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  size_t size() const { return size_; }

  void Read(size_t offset, size_t size, void* out) const;

 private:
  std::filesystem::path path_;
  size_t size_ = 0;
  int descriptor_ = -1;
};

}  // namespace nibble
