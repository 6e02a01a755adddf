// Lays a layer's frozen weights and its adapter out as one plain matrix, for a pass over many rows.
//
//            cols        tail
//        +-----------+---------+
//   rows |     W     | scale B |     out = [in, in A'] [W, scale B]'
//        +-----------+---------+
//   tail |     A     |               the input's gradient = [g, g scale B] [W; A]
//        +-----------+
//
// So in either direction the adapter only deepens the layer's own product by the tail.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/linear/packed_matrix.h"
#include "kernels/cuda/training/matrix.h"

namespace nibble::cuda {

// out[row_map[i]][col_map[j]] = weights[first_row + i][j], for i < num_rows. A map that is null
// changes nothing. `first_row` is a multiple of kTileRows, and the columns are a multiple of 8.
struct ExpandParams {
  PackedMatrix weights;
  int first_row = 0;
  int num_rows = 0;
  const int32_t* row_map = nullptr;
  const int32_t* col_map = nullptr;
  Matrix out;
};
void ExpandWeights(const Queue& queue, const ExpandParams& params);

// The adapters of layers that are multiplied as one. Each has its own rows and part of the tail.
struct AdapterBlocks {
  static constexpr int kMaxBlocks = 3;

  struct Block {
    int first_row = 0;
    int num_rows = 0;
    int first_rank = 0;
    int rank = 0;
    float scale = 0;
    size_t a = 0;  // Where A, [rank][cols], starts among the values.
    size_t b = 0;  // Where B, [num_rows][rank], starts.
  };

  int rows = 0;
  int cols = 0;
  int tail = 0;
  Block blocks[kMaxBlocks];
};

// Writes both tails of `out`, with zeros outside the blocks.
void PlaceAdapter(const Queue& queue, const AdapterBlocks& adapter, const float* values,
                  const Matrix& out);

// Adds the gradients of those tails, [tail][cols] and [rows][tail], to those of the values.
void CollectGradients(const Queue& queue, const AdapterBlocks& adapter, const float* of_a,
                      const float* of_b, float* gradients);

}  // namespace nibble::cuda
