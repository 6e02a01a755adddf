// How LoRA adapters lie in device memory, and how a step's rows are grouped by adapter. All of it
// is made on the host.
//
// A *slot* holds one adapter: an AdapterEntry for each packed matrix, then their values. A rank is
// padded with zeros to *slices* of 16, the depth of one tensor core product. A slice is
// A[parts][16][cols] and then B[rows][16], in the activations' type.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/dtype.h"

namespace nibble::cuda {

constexpr int kSliceRanks = 16;
constexpr int NumSlices(int rank) { return (rank + kSliceRanks - 1) / kSliceRanks; }

// A packed matrix joins up to three layers, its *parts*, and each has an A of its own.
struct JoinedShape {
  static constexpr int kMaxParts = 3;

  int rows = 0;  // A multiple of 8, as are `cols` and `part_starts`.
  int cols = 0;
  int num_parts = 1;
  bool alternating = false;                             // Two parts take turns, row by row.
  int part_starts[kMaxParts - 1] = {INT_MAX, INT_MAX};  // Otherwise, where the later ones begin.

  constexpr int PartOf(int row) const {
    return alternating ? row % 2 : int{row >= part_starts[0]} + int{row >= part_starts[1]};
  }

  // In elements, within a slice.
  constexpr size_t IndexOfA(int part, int rank) const {
    return static_cast<size_t>(part * kSliceRanks + rank) * cols;
  }
  constexpr size_t IndexOfB(int row) const {
    return IndexOfA(num_parts, 0) + static_cast<size_t>(row) * kSliceRanks;
  }
  constexpr size_t SliceSize() const { return IndexOfB(rows); }
};

struct alignas(32) AdapterEntry {
  size_t offset_bytes = 0;  // Of its first slice in the slot; a multiple of 32.
  int num_slices = 0;       // 0 leaves the matrix alone.
  float scales[JoinedShape::kMaxParts] = {};
};

// One part's share of an adapter.
struct LoraFactors {
  int rank = 0;
  const float* a = nullptr;  // [rank][cols]
  const float* b = nullptr;  // [the part's rows][rank]
};

// Writes as many slices as the largest rank needs. Row i of the matrix is row source_rows[i] of its
// part.
void PackAdapter(const JoinedShape& shape, std::span<const int32_t> source_rows,
                 std::span<const LoraFactors> parts, DType type, uint16_t* out);

// Rows of a step that have the same adapter, or none. They need not be neighbours.
struct AdapterTile {
  static constexpr int kRows = 16;

  int32_t slot = -1;  // Negative: none.
  int32_t num_rows = 0;
  int32_t rows[kRows] = {};
};

// Puts each row into one tile. The tiles of a slot follow each other.
std::vector<AdapterTile> PlanAdapterTiles(std::span<const int32_t> slot_of_row);

constexpr int MaxAdapterTiles(int num_rows, int num_slots) {
  return num_rows / AdapterTile::kRows + num_slots + 1;
}

}  // namespace nibble::cuda
