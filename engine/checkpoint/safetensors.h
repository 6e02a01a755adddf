// Reads one safetensors file. The whole header is checked when the file is opened; the data are
// read on demand. Failures throw Error(kBadModel) and name the file and the tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace nibble {

class InputFile;

using TensorShape = std::vector<int64_t>;

// "[576, 1536]"
std::string FormatShape(const TensorShape& shape);

// A place in a file, which it keeps open. Elements are little-endian and row-major.
struct Tensor {
  std::string name;
  std::string dtype;  // As the file spells it: "BF16", "I32", "U8".
  TensorShape shape;
  std::shared_ptr<const InputFile> file;
  size_t file_offset = 0;
  size_t size_bytes = 0;

  // Copies `size` bytes, from byte `offset` of the tensor on. Safe to call from several threads.
  void Read(size_t offset, size_t size, void* out) const;

  // All the bytes, as they are stored, seen as elements of T.
  template <typename T>
  std::vector<T> ReadAll() const {
    std::vector<T> elements(size_bytes / sizeof(T));
    Read(0, elements.size() * sizeof(T), elements.data());
    return elements;
  }

  // All the bytes, at any alignment, for scattered access. See InputFile::Map.
  std::shared_ptr<const uint8_t> Map() const;

  // These throw unless the tensor is F32, F16 or BF16.
  DType FloatType() const;
  void ReadFloats(size_t first, size_t count, float* out) const;
  std::vector<float> ToFloats() const;

  // Throws Error(kBadModel): "<file>: tensor <name> <problem>".
  [[noreturn]] void Refuse(const std::string& problem) const;
};

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  // Throws when there is no such tensor.
  const Tensor& Get(const std::string& name) const;

 private:
  std::filesystem::path path_;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace nibble
