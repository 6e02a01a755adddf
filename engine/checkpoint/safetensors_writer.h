// Writes a safetensors file whose tensors are known beforehand, a piece at a time and in any order.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/checkpoint/safetensors.h"

namespace nibble {

struct PlannedTensor {
  std::string name;
  std::string dtype;
  TensorShape shape;
  size_t size_bytes = 0;
};

// Failures throw Error and name the file.
class SafetensorsWriter {
 public:
  // Reserves the whole file, so that a full disk shows at once.
  SafetensorsWriter(std::filesystem::path path, std::vector<PlannedTensor> tensors);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  // Writes the tensor's next elements.
  template <typename T>
  void Append(const std::string& name, const std::vector<T>& elements) {
    AppendBytes(name, std::as_bytes(std::span(elements)));
  }

  // Throws unless every tensor was written to its end.
  void Close();

 private:
  struct Room {
    size_t next;
    size_t end;
  };

  void AppendBytes(const std::string& name, std::span<const std::byte> bytes);
  void WriteAt(size_t offset, std::span<const std::byte> bytes);

  std::filesystem::path path_;
  int descriptor_ = -1;
  size_t data_offset_ = 0;
  std::map<std::string, Room> rooms_;  // Counted from `data_offset_`.
};

}  // namespace nibble
