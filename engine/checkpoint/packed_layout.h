// What a quantization method must provide: a way from its tensors to the one weight description.
#pragma once

#include <memory>
#include <string>

#include "engine/checkpoint/tensor_store.h"
#include "kernels/weights.h"

namespace nibble {

class PackedLayout {
 public:
  virtual ~PackedLayout() = default;

  // Takes the tensors of `layer` out of the store. Null when that layer is not stored packed.
  virtual std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer,
                                                   int rows, int cols) const = 0;
};

}  // namespace nibble
