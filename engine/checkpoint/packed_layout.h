// What a quantization method must provide: a way from its tensors to the one weight description.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/tensor_store.h"
#include "kernels/weights.h"

namespace nibble {

class PackedLayout {
 public:
  virtual ~PackedLayout() = default;

  // Takes the tensors of `layer` out of the store. Null when that layer is not stored packed.
  virtual std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer,
                                                   int rows, int cols) const = 0;

  virtual std::vector<float> TakeVector(TensorStore& store, const std::string& name,
                                        int size) const {
    return store.Take(name, {size}).ToFloats();
  }

  // The format that the settings promise for a linear layer of `cols` inputs.
  virtual WeightFormat PromisedFormat(int cols) const = 0;
};

// Checks that the layouts share. Each throws Error(kBadModel).
int ReadPackedBits(const JsonNode& bits);  // 4 or 8.
int ReadGroupSize(const JsonNode& size);   // A multiple of 32, or 0 for the whole row.
void CheckWholeGroups(const Tensor& levels, int cols, int group_size);
Tensor TakePackedWords(TensorStore& store, const std::string& name, const TensorShape& shape);

}  // namespace nibble
