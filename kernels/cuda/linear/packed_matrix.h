// How a weight matrix lies in device memory: pre-shuffled into the order in which tensor cores
// take their first operand, so that a thread's share of it arrives by wide loads.
//
// A *block* is 64 outputs by 128 inputs: its values, then its scales, then its zero points. The
// blocks of the same 64 outputs follow each other and form a *tile*. A block has four *strips* of
// 16 outputs, one for each warp of a warpgroup. Padding holds weights of zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime.h"
#include "kernels/weights.h"

namespace nibble::cuda {

constexpr int kTileRows = 64;
constexpr int kStripRows = 16;
constexpr int kBlockCols = 128;

struct BlockLayout {
  int bits = 16;   // 4, 8, or 16 for plain weights of the activations' type.
  int groups = 0;  // Scales and zero points for each row of a block: 1, 4, or 0 when plain.

  // The most compact layout that holds the levels and groups of this format.
  static constexpr BlockLayout For(const WeightFormat& format, int cols) {
    if (format.bits == 0) return {16, 0};
    const bool wide_groups = format.group_size % kBlockCols == 0 || format.group_size == cols;
    return {format.bits, format.bits == 4 && wide_groups ? 1 : 4};
  }

  constexpr int StripBytes() const { return kStripRows * kBlockCols * bits / 8; }
  constexpr int ScalesOffset() const { return kTileRows / kStripRows * StripBytes(); }
  constexpr int ZerosOffset() const { return ScalesOffset() + kTileRows * groups * 2; }
  constexpr int Bytes() const { return ZerosOffset() + kTileRows * groups; }

  // Where a weight starts, in bits. Lane 4g + t holds rows 2g and 2g + 1 of a strip, and of every
  // 16 columns 2t, 2t + 1, 2t + 8 and 2t + 9: four registers of two neighbours each. 4-bit
  // neighbours lie 16 bits apart, so that one mask extracts a register.
  constexpr unsigned BitOffset(unsigned row, unsigned col) const {
    const unsigned lane = row % 16 / 2 * 4 + col % 8 / 2;
    const unsigned reg = row % 2 + col % 16 / 8 * 2;
    const unsigned in_step = bits == 4 ? col % 2 * 16 + reg * 4 : (reg * 2 + col % 2) * bits;
    const unsigned in_lane = col / 16 * 8 * bits + in_step;
    const unsigned piece = bits == 4 ? 64 : 128;  // What a lane takes with one load.
    return row / kStripRows * StripBytes() * 8 + (in_lane / piece * 32 + lane) * piece +
           in_lane % piece;
  }

  // Into the scales (16 bits, of the activations' type) and the zero points (8 bits).
  constexpr unsigned GroupIndex(unsigned row, unsigned group) const {
    return (row / 2 * groups + group) * 2 + row % 2;
  }

  bool operator==(const BlockLayout&) const = default;
};

struct PackedMatrix {
  uint8_t* data = nullptr;  // Aligned to 16 bytes.
  int rows = 0;
  int cols = 0;
  BlockLayout layout;
  DType type = DType::kBF16;  // Of the activations that it multiplies: fp16 or bf16.

  static PackedMatrix For(const WeightSource& source, DType type) {
    return {nullptr, source.rows(), source.cols(), BlockLayout::For(source.format(), source.cols()),
            type};
  }

  constexpr int NumTiles() const { return (rows + kTileRows - 1) / kTileRows; }
  constexpr int BlocksPerTile() const { return (cols + kBlockCols - 1) / kBlockCols; }
  constexpr size_t Bytes() const { return BlockOffset(NumTiles(), 0); }
  constexpr size_t BlockOffset(int tile, int block) const {
    return (static_cast<size_t>(tile) * BlocksPerTile() + block) * layout.Bytes();
  }
};

// Packs rows [begin, end) of `matrix` from `rows`, which is in device memory. `begin` is a multiple
// of kTileRows, and so is `end` unless it is the last row's.
void PackRows(cudaStream_t stream, const WeightFormat& format, const WeightRows& rows, int begin,
              int end, const PackedMatrix& matrix);

}  // namespace nibble::cuda
