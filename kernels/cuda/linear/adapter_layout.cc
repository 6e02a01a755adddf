#include "kernels/cuda/linear/adapter_layout.h"

#include <algorithm>
#include <numeric>

namespace nibble::cuda {
namespace {

// Fills `size` elements: `count` values, then zeros.
void StorePadded(DType type, const float* values, size_t count, size_t size, uint16_t* out) {
  if (type == DType::kF16) {
    for (size_t i = 0; i < count; ++i) out[i] = FloatToF16(values[i]);
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = FloatToBF16(values[i]);
  }
  std::fill(out + count, out + size, 0);
}

}  // namespace

void PackAdapter(const JoinedShape& shape, std::span<const int32_t> source_rows,
                 std::span<const LoraFactors> parts, DType type, uint16_t* out) {
  int rank = 0;
  for (const LoraFactors& part : parts) rank = std::max(rank, part.rank);
  const size_t cols = shape.cols;
  for (int slice = 0; slice < NumSlices(rank); ++slice, out += shape.SliceSize()) {
    // The part's ranks that fall into this slice.
    const auto first = [&](const LoraFactors& part) {
      return std::min(slice * kSliceRanks, part.rank);
    };
    const auto count = [&](const LoraFactors& part) {
      return std::min(part.rank - first(part), kSliceRanks);
    };
    for (int i = 0; i < shape.num_parts; ++i) {
      StorePadded(type, parts[i].a + first(parts[i]) * cols, count(parts[i]) * cols,
                  kSliceRanks * cols, out + shape.IndexOfA(i, 0));
    }
    for (int row = 0; row < shape.rows; ++row) {
      const LoraFactors& part = parts[shape.PartOf(row)];
      const float* b = part.b + static_cast<size_t>(source_rows[row]) * part.rank;
      StorePadded(type, b + first(part), count(part), kSliceRanks, out + shape.IndexOfB(row));
    }
  }
}

std::vector<AdapterTile> PlanAdapterTiles(std::span<const int32_t> slot_of_row) {
  std::vector<int32_t> rows(slot_of_row.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::stable_sort(rows.begin(), rows.end(),
                   [&](int32_t a, int32_t b) { return slot_of_row[a] < slot_of_row[b]; });
  std::vector<AdapterTile> tiles;
  for (const int32_t row : rows) {
    const int32_t slot = slot_of_row[row];
    if (tiles.empty() || tiles.back().slot != slot || tiles.back().num_rows == AdapterTile::kRows)
      tiles.push_back({.slot = slot});
    AdapterTile& tile = tiles.back();
    tile.rows[tile.num_rows++] = row;
  }
  return tiles;
}

}  // namespace nibble::cuda
