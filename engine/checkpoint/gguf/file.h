// A GGUF model: its metadata, and where its tensors lie in one file or several. Every count and
// size is checked against the file before anything is allocated for it. Failures throw
// Error(kBadModel) and name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/safetensors.h"

namespace nibble {

// The GGUF file that `path` is, or the one that it holds if it is a folder without safetensors
// weights. Throws if it holds several.
std::optional<std::filesystem::path> FindGgufModel(const std::filesystem::path& path);

// An array of the metadata, which is read only if it is wanted.
struct GgufArray {
  uint32_t element_type = 0;
  size_t count = 0;
  size_t file_offset = 0;
};

class GgufFile {
 public:
  enum class Extent {
    kWhole,
    kHeader,  // The files may end after their headers, so no tensor may be read.
  };

  // `path` may be any part of a split model.
  explicit GgufFile(const std::filesystem::path& path, Extent extent = Extent::kWhole);

  const std::filesystem::path& path() const;
  bool has_data() const { return extent_ == Extent::kWhole; }

  // A value of the metadata. An array shows as an empty list.
  JsonNode operator[](const std::string& key) const { return metadata_[key]; }
  // The elements of an array, or none if there is no such key.
  std::vector<std::string> Strings(const std::string& key) const;
  std::vector<double> Numbers(const std::string& key) const;

  // Shapes have the slowest axis first, as in safetensors, and `dtype` is a GgufType's name.
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

 private:
  const GgufArray* FindArray(const std::string& key, bool of_strings) const;

  Extent extent_;
  std::shared_ptr<const InputFile> first_part_;
  JsonNode metadata_;
  std::map<std::string, GgufArray> arrays_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace nibble
