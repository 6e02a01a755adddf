// The one description of a weight matrix. Checkpoints decode to it, and each back end packs it
// into its own layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace nibble {

// Quantized: w = scale * (level - zero), with one scale and zero a group of inputs. Levels and
// zeros are unsigned. Plain: w is stored as it is.
struct WeightFormat {
  int bits = 0;              // 4 or 8; 0 means plain.
  int group_size = 0;        // A multiple of 32 that divides the number of columns.
  bool has_zeros = false;    // When false, every zero is 2^(bits - 1).
  DType type = DType::kF16;  // Of plain weights; else the type that holds every scale exactly.

  bool quantized() const { return bits != 0; }
  size_t RowBytes(int cols) const {
    return quantized() ? static_cast<size_t>(cols) * bits / 8
                       : static_cast<size_t>(cols) * SizeOf(type);
  }
  int NumGroups(int cols) const { return quantized() ? cols / group_size : 0; }
  bool operator==(const WeightFormat&) const = default;
};

// Caller-owned room for consecutive rows, each array dense and row-major.
struct WeightRows {
  uint8_t* values = nullptr;  // [rows][RowBytes]; of two 4-bit levels, the low nibble is first.
  float* scales = nullptr;    // [rows][NumGroups]
  uint8_t* zeros = nullptr;   // [rows][NumGroups]; filled whatever has_zeros says.
};

// A matrix of `rows` outputs by `cols` inputs that is decoded on demand, so that loading never
// holds a second whole copy of it.
class WeightSource {
 public:
  WeightSource(int rows, int cols, WeightFormat format)
      : rows_(rows), cols_(cols), format_(format) {}
  virtual ~WeightSource() = default;

  int rows() const { return rows_; }
  int cols() const { return cols_; }
  const WeightFormat& format() const { return format_; }

  // Decodes rows [begin, end). May be called from several threads at once.
  virtual void ReadRows(int begin, int end, const WeightRows& out) const = 0;

 private:
  int rows_;
  int cols_;
  WeightFormat format_;
};

}  // namespace nibble
