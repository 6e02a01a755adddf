#include "engine/checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "engine/base/error.h"

namespace nibble {
namespace {

[[noreturn]] void CannotRead(const std::filesystem::path& path, const std::string& cause) {
  throw Error(ErrorKind::kBadModel, "cannot read " + path.string() + ": " + cause);
}

}  // namespace

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);  // Fails for all but a regular file.
  if (error) CannotRead(path_, error.message());
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) CannotRead(path_, std::generic_category().message(errno));
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::Read(size_t offset, size_t size, void* out) const {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(out) + done, size - done, offset + done);
    if (count == 0) CannotRead(path_, "it is truncated");
    if (count < 0 && errno != EINTR) CannotRead(path_, std::generic_category().message(errno));
    if (count > 0) done += count;
  }
}

std::shared_ptr<const uint8_t> InputFile::Map(size_t offset, size_t size) const {
  const size_t lead = offset % sysconf(_SC_PAGESIZE);
  const size_t length = lead + size;
  void* pages = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor_, offset - lead);
  if (pages == MAP_FAILED) CannotRead(path_, std::generic_category().message(errno));
  return {static_cast<const uint8_t*>(pages) + lead,
          [pages, length](const uint8_t*) { munmap(pages, length); }};
}

}  // namespace nibble
