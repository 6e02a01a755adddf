// A linear layer whose rows each have a LoRA adapter of their own, or none.
#pragma once

#include "kernels/cuda/linear/adapter_layout.h"
#include "kernels/cuda/linear/linear.h"

namespace nibble::cuda {

// What a block keeps of each slice in shared memory bounds the rank.
constexpr int kMaxAdapterRank = 256;

struct AdapterWorkspace {
  // Each signal has a cache line to itself, since blocks poll it.
  static constexpr int kSignalStride = 32;
  static constexpr size_t NumSignals(int num_tiles) { return (num_tiles + 1) * kSignalStride; }
  static size_t NumPartials(const Queue& queue, int max_tiles, int max_slices);

  float* sums = nullptr;      // [num_rows][shape.rows]
  float* partials = nullptr;  // [NumPartials]
  // Zero beforehand, and not shared with another launch in the same chain, which may overlap.
  int* signals = nullptr;
};

// Adds scale * B * (A * in[row]) to the layer's sums, divided like them by the root mean square.
struct AdapterParams {
  JoinedShape shape;
  Activations in;  // The layer's input, before any reordering of its columns.
  const uint8_t* slots = nullptr;
  size_t slot_bytes = 0;  // A multiple of 32.
  int entry = 0;          // This layer's, in each slot.
  int max_slices = 0;     // Of the entries that the tiles name.
  // Some may be empty. A row that is in none is not written.
  const AdapterTile* tiles = nullptr;
  int num_tiles = 0;
  AdapterWorkspace workspace;
};

// Two launches. Slots, tiles and signals are read before the previous kernel has ended.
void AdaptedLinear(const Queue& queue, const LinearParams& layer, const AdapterParams& adapters);

}  // namespace nibble::cuda
