// Makes safetensors files, sound or broken, for tests to load.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace nibble::test {

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;
};

using StoredTensors = std::map<std::string, StoredTensor>;

template <typename T>
std::string BytesOf(const std::vector<T>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(T)};
}

// Rounds the values to `dtype`: "F32", "F16" or "BF16".
StoredTensor FloatTensor(const std::string& dtype, const std::vector<int64_t>& shape,
                         const std::vector<float>& values);

// The header is not padded, so the data lie at any alignment.
std::string SafetensorsBytes(const std::string& header, const std::string& data);
std::string SafetensorsBytes(const StoredTensors& tensors);

}  // namespace nibble::test
