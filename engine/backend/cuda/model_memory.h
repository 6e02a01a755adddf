// The device memory of a lowered model: buffers, constants and packed weights.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/linear/upload.h"

namespace nibble::cuda {

// Memory starts as zeros. What the GPU has no room for throws an Error that says what to try.
class ModelMemory {
 public:
  template <typename T>
  T* Allocate(size_t count) {
    return static_cast<T*>(AllocateBytes(count * sizeof(T)));
  }

  // Layers share one buffer for each key and size.
  template <typename T>
  T* BufferFor(int key, size_t count) {
    void*& buffer = buffers_[{key, count * sizeof(T)}];
    if (buffer == nullptr) buffer = Allocate<T>(count);
    return static_cast<T*>(buffer);
  }

  // Null for no values.
  template <typename Values>
  const typename Values::value_type* Constant(const Values& values) {
    return static_cast<const typename Values::value_type*>(Copy(std::as_bytes(std::span(values))));
  }

  // Its memory is set by LoadWeights, which `source` must live to see.
  const PackedMatrix& MatrixFor(const WeightSource& source, DType type);
  // Returns the bytes that they take.
  size_t LoadWeights(int num_threads);

 private:
  void* AllocateBytes(size_t bytes);
  const void* Copy(std::span<const std::byte> bytes);

  std::vector<DeviceArray<uint8_t>> allocations_;
  std::map<std::pair<int, size_t>, void*> buffers_;
  std::deque<WeightUpload> matrices_;
};

}  // namespace nibble::cuda
