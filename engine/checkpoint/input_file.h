// A large file that several threads read at once. Positioned reads are as fast as copying from a
// mapping, leave none of the file's pages in the process, and turn an I/O fault into an error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>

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

  // For bytes that are wanted in runs too short for a read each. They stay mapped while the pointer
  // lives. `size` must not be 0.
  std::shared_ptr<const uint8_t> Map(size_t offset, size_t size) const;

 private:
  std::filesystem::path path_;
  size_t size_ = 0;
  int descriptor_ = -1;
};

}  // namespace nibble
