#include "engine/backend/cuda/model_memory.h"

#include <string>

#include "engine/base/error.h"

namespace nibble::cuda {
namespace {

// Smaller allocations are many, and do not ask first whether there is room.
constexpr size_t kLargeBytes = 16 << 20;

void CheckRoom(size_t bytes) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  Check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for free memory");
  if (bytes <= free_bytes) return;
  throw Error(ErrorKind::kUnavailable,
              "the model needs " + std::to_string(bytes >> 20) + " MiB more and the GPU has " +
                  std::to_string(free_bytes >> 20) +
                  " MiB free; try --quantization int4, a lower --max-num-seqs, "
                  "--max-num-batched-tokens or --max-loras, or --device cpu");
}

size_t AlignedBytes(const PackedMatrix& matrix) {
  constexpr size_t kAlignment = 1024;
  return (matrix.Bytes() + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

void* ModelMemory::AllocateBytes(size_t bytes) {
  if (bytes >= kLargeBytes) CheckRoom(bytes);
  return allocations_.emplace_back(MakeDeviceArray<uint8_t>(bytes)).get();
}

const void* ModelMemory::Copy(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  void* device = AllocateBytes(bytes.size());
  Check(cudaMemcpy(device, bytes.data(), bytes.size(), cudaMemcpyHostToDevice),
        "copying a constant");
  return device;
}

const PackedMatrix& ModelMemory::MatrixFor(const WeightSource& source, DType type) {
  for (const WeightUpload& known : matrices_) {
    if (known.source == &source) return known.matrix;
  }
  return matrices_.emplace_back(WeightUpload{&source, PackedMatrix::For(source, type)}).matrix;
}

// One allocation holds them all: each would otherwise be rounded up to 2 MB.
size_t ModelMemory::LoadWeights(int num_threads) {
  size_t bytes = 0;
  for (const WeightUpload& each : matrices_) bytes += AlignedBytes(each.matrix);
  auto* next = Allocate<uint8_t>(bytes);
  for (WeightUpload& each : matrices_) {
    each.matrix.data = next;
    next += AlignedBytes(each.matrix);
  }
  UploadWeights(std::vector(matrices_.begin(), matrices_.end()), num_threads);
  return bytes;
}

}  // namespace nibble::cuda
