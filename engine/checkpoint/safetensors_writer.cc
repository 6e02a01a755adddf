#include "engine/checkpoint/safetensors_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/base/error.h"
#include "engine/checkpoint/staged_folder.h"

namespace nibble {

SafetensorsWriter::SafetensorsWriter(std::filesystem::path path, std::vector<PlannedTensor> tensors)
    : path_(std::move(path)) {
  // The format allows no gaps, so only this order keeps every element aligned.
  constexpr size_t kAlignment = sizeof(uint64_t);
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return std::countr_zero(a.size_bytes | kAlignment) >
           std::countr_zero(b.size_bytes | kAlignment);
  });
  nlohmann::json index;
  index["__metadata__"]["format"] = "pt";  // transformers 4 insists on it.
  size_t end = 0;
  for (const PlannedTensor& tensor : tensors) {
    const size_t begin = std::exchange(end, end + tensor.size_bytes);
    rooms_[tensor.name] = {begin, end};
    index[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
  }
  std::string header = index.dump();
  header.append(-header.size() % kAlignment, ' ');
  const uint64_t header_size = header.size();
  header.insert(0, reinterpret_cast<const char*>(&header_size), sizeof(header_size));
  data_offset_ = header.size();

  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) RefuseWrite(path_, errno);
  try {
    const auto size = static_cast<off_t>(data_offset_ + end);
    if (fallocate(descriptor_, 0, 0, size) != 0 && errno != EOPNOTSUPP) RefuseWrite(path_, errno);
    WriteAt(0, std::as_bytes(std::span(header)));
  } catch (const Error&) {
    close(descriptor_);
    throw;
  }
}

SafetensorsWriter::~SafetensorsWriter() {
  if (descriptor_ >= 0) close(descriptor_);
}

void SafetensorsWriter::Close() {
  for (const auto& [name, room] : rooms_) {
    if (room.next != room.end) throw Error(ErrorKind::kInternal, name + " was not written whole");
  }
  if (close(std::exchange(descriptor_, -1)) != 0) RefuseWrite(path_, errno);
}

void SafetensorsWriter::AppendBytes(const std::string& name, std::span<const std::byte> bytes) {
  Room& room = rooms_.at(name);
  WriteAt(data_offset_ + room.next, bytes);
  room.next += bytes.size();
}

void SafetensorsWriter::WriteAt(size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) RefuseWrite(path_, errno);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

}  // namespace nibble
