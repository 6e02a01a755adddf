// Packs weight matrices into the layout of PackedMatrix, and owns them.
#pragma once

#include <span>
#include <unordered_map>

#include "kernels/cpu/context.h"
#include "kernels/cpu/memory.h"

namespace nibble::cpu {

class PackedWeights {
 public:
  // For a matrix, a later one of as many rows that is read along with it. Their panels alternate,
  // since memory delivers one stream faster than two.
  using Partners = std::unordered_map<const WeightSource*, const WeightSource*>;

  // The matrices lie end to end in the order given. A source named twice is packed once.
  PackedWeights(ThreadPool& pool, std::span<const WeightSource* const> sources,
                const Partners& partners = {});

  const PackedMatrix& Of(const WeightSource& source) const { return matrices_.at(&source); }

  // The memory from a matrix's start to the end of the last matrix.
  std::span<const uint8_t> From(const PackedMatrix& matrix) const {
    return {matrix.data, memory_.get() + size_bytes_};
  }

  // The memory that these would take.
  static size_t SizeBytes(std::span<const WeightSource* const> sources);

 private:
  std::unordered_map<const WeightSource*, PackedMatrix> matrices_;
  size_t size_bytes_;
  MappedArray<uint8_t> memory_;
};

// Expands one row into matrix.cols floats: a token's embedding.
void UnpackRow(const PackedMatrix& matrix, int row, float* out);

}  // namespace nibble::cpu
