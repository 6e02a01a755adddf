// A model's weights by layer name, whatever their layout in the files.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/packed_layout.h"
#include "engine/checkpoint/quantize.h"
#include "engine/checkpoint/tensor_store.h"
#include "kernels/weights.h"

namespace nibble {

class GgufFile;

struct VocabularyWeights {
  std::shared_ptr<const WeightSource> embedding;
  std::shared_ptr<const WeightSource> head;  // The same pointer when they are tied.
};

// Each layer may be taken once, and its weights outlive this object. A missing or misshapen tensor
// throws Error(kBadModel).
class Checkpoint {
 public:
  // `config` is the folder's config.json.
  Checkpoint(const std::filesystem::path& folder, const JsonNode& config,
             Quantization quantization);

  // Layers go by the names that transformers gives them.
  Checkpoint(const GgufFile& file, Quantization quantization);

  // Opens no tensor file. Matrices have the formats that the settings promise, or `plain_type`, but
  // cannot be read, and vectors are empty.
  static Checkpoint Outline(const std::filesystem::path& folder, const JsonNode& config,
                            Quantization quantization, DType plain_type);

  std::shared_ptr<const WeightSource> TakeLinear(const std::string& layer, int rows, int cols);
  VocabularyWeights TakeVocabulary(const std::string& embedding, const std::string& head, bool tied,
                                   int rows, int cols);
  std::vector<float> TakeVector(const std::string& tensor, int size);

  // For a file that holds more than the language model. An outline has no tensors.
  bool HasTensorsUnder(const std::string& prefix) const {
    return store_ && store_->HasUnder(prefix);
  }
  void PassOver(const std::string& prefix) {
    if (store_) store_->DiscardUnder(prefix);
  }

  // Throws if a tensor that could matter was not taken.
  void CheckAllTaken() const {
    if (store_) store_->CheckAllTaken();
  }

  // Of what was taken: "362M parameters, int4 in groups of 32 with zero points, head int8 in ...".
  std::string Describe() const;

 private:
  Checkpoint(std::unique_ptr<PackedLayout> layout, Quantization quantization);

  std::shared_ptr<const WeightSource> TakeStored(const std::string& layer, int rows, int cols);
  std::shared_ptr<const WeightSource> TakeMatrix(const std::string& layer, int rows, int cols,
                                                 bool is_linear);
  std::string DescribeFormat(const WeightFormat& format) const;

  std::unique_ptr<PackedLayout> layout_;  // Null for a plain checkpoint.
  std::optional<TensorStore> store_;      // Nothing for an outline.
  DType outline_type_ = DType::kBF16;
  Quantization quantization_;
  int64_t num_parameters_ = 0;
  std::vector<WeightFormat> linear_formats_;  // Each once, as they were met.
  WeightFormat head_format_;
  std::vector<std::pair<WeightFormat, std::string>> format_names_;  // A GGUF file's own.
};

}  // namespace nibble
