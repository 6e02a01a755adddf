// How a weight matrix lies in device memory: pre-shuffled into the order in which tensor cores
// take their first operand, so that a thread's share of it arrives by wide loads.
//
// A *block* is 64 outputs by 128 inputs: its values, then its factors and zero points. The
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

// What turns a row's levels into weights. Factors are 16 bits wide, of the activations' type.
enum class Scaling {
  kPlain,    // Nothing: the values are weights.
  kWide,     // One scale and zero point for the block.
  kZeros,    // A scale and a zero point for every 32 columns.
  kOffsets,  // A scale and an offset for every 32 columns: scale * (level - middle) + offset.
  kFine,     // A scale for every 16 columns: scale * (level - middle).
};

struct BlockLayout {
  int bits = 16;  // 4, 5, 6, 8, or 16 for plain weights of the activations' type.
  Scaling scaling = Scaling::kPlain;

  // The most compact layout that holds the levels and groups of this format. Two-level scales are
  // multiplied out, which costs half a bit a weight and saves the kernels that work.
  static constexpr BlockLayout For(const WeightFormat& format, int cols) {
    if (format.bits == 0) return {};
    if (format.bits == 6) return {6, Scaling::kFine};
    if (format.bits == 5 || format.has_offsets) return {format.bits, Scaling::kOffsets};
    const bool wide_groups = format.group_size % kBlockCols == 0 || format.group_size == cols;
    return {format.bits, format.bits == 4 && wide_groups ? Scaling::kWide : Scaling::kZeros};
  }

  // For each row of a block.
  constexpr int NumGroups() const {
    if (scaling == Scaling::kPlain) return 0;
    return scaling == Scaling::kWide ? 1 : (scaling == Scaling::kFine ? 8 : 4);
  }
  constexpr int NumFactors() const { return scaling == Scaling::kOffsets ? 8 : NumGroups(); }
  constexpr bool HasZeros() const {
    return scaling == Scaling::kWide || scaling == Scaling::kZeros;
  }
  constexpr int MiddleLevel() const { return 1 << (bits - 1); }
  // 5 and 6-bit levels lie as 4-bit ones do, and their high bits follow at the end of the strip.
  constexpr int LowBits() const { return bits < 8 ? 4 : bits; }

  constexpr int HighBitsOffset() const { return kStripRows * kBlockCols * LowBits() / 8; }
  constexpr int StripBytes() const { return kStripRows * kBlockCols * bits / 8; }
  constexpr int FactorsOffset() const { return kTileRows / kStripRows * StripBytes(); }
  constexpr int ZerosOffset() const { return FactorsOffset() + kTileRows * NumFactors() * 2; }
  constexpr int Bytes() const { return ZerosOffset() + (HasZeros() ? kTileRows * NumGroups() : 0); }

  // Where a weight starts, in bits. Lane 4g + t holds rows 2g and 2g + 1 of a strip, and of every
  // 16 columns 2t, 2t + 1, 2t + 8 and 2t + 9: four registers of two neighbours each. 4-bit
  // neighbours lie 16 bits apart, so that one mask extracts a register.
  constexpr unsigned BitOffset(unsigned row, unsigned col) const {
    const unsigned low = LowBits();
    const unsigned reg = row % 2 + col % 16 / 8 * 2;
    const unsigned in_step = low == 4 ? col % 2 * 16 + reg * 4 : (reg * 2 + col % 2) * low;
    const unsigned in_lane = col / 16 * 8 * low + in_step;
    const unsigned piece = low == 4 ? 64 : 128;  // What a lane takes with one load.
    return row / kStripRows * StripBytes() * 8 + (in_lane / piece * 32 + Lane(row, col)) * piece +
           in_lane % piece;
  }

  // High bits lie in the same byte of their word as the low ones do of theirs, so one shift brings
  // those of four weights into place.
  constexpr unsigned HighBitOffset(unsigned row, unsigned col) const {
    const unsigned in_byte = (col / 16 * 2 + row % 2) * (bits - 4);
    const unsigned byte = col % 2 * 2 + col % 16 / 8;
    return (row / kStripRows * StripBytes() + HighBitsOffset()) * 8 +
           (in_byte / 8 * 32 + Lane(row, col)) * 32 + byte * 8 + in_byte % 8;
  }

  // Of a group's scale among the factors, and of its zero point. Its offset is two factors on.
  constexpr unsigned GroupIndex(unsigned row, unsigned group) const {
    if (HasZeros()) return (row / 2 * NumGroups() + group) * 2 + row % 2;
    const unsigned factor = group * (8 / NumGroups());
    return (factor / 2 * (kTileRows / 2) + row / 2) * 4 + factor % 2 * 2 + row % 2;
  }

  static constexpr unsigned Lane(unsigned row, unsigned col) {
    return row % 16 / 2 * 4 + col % 8 / 2;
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
