#include "engine/checkpoint/packed_layout.h"

#include <limits>

namespace nibble {

int ReadPackedBits(const JsonNode& bits) {
  const int count = bits.Integer(1, 64);
  if (count != 4 && count != 8) bits.Refuse("is " + std::to_string(count) + ", but must be 4 or 8");
  return count;
}

int ReadGroupSize(const JsonNode& size) {
  const int group_size = size.Integer(-1, std::numeric_limits<int>::max());
  if (group_size == -1) return 0;
  if (group_size == 0 || group_size % 32 != 0) {
    size.Refuse("is " + std::to_string(group_size) + ", but must be a multiple of 32");
  }
  return group_size;
}

void CheckWholeGroups(const Tensor& levels, int cols, int group_size) {
  if (group_size % 32 != 0 || cols % group_size != 0) {
    levels.Refuse("has " + std::to_string(cols) + " inputs in groups of " +
                  std::to_string(group_size) + "; groups must be whole and a multiple of 32");
  }
}

Tensor TakePackedWords(TensorStore& store, const std::string& name, const TensorShape& shape) {
  Tensor tensor = store.Take(name, shape);
  if (tensor.dtype != "I32") tensor.Refuse("is " + tensor.dtype + ", but must be I32");
  return tensor;
}

}  // namespace nibble
