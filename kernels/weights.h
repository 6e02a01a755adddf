// The one description of a weight matrix. Checkpoints decode to it, and each back end packs it
// into its own layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/dtype.h"

namespace nibble {

// Two-level scales share their outer factors among this many inputs.
constexpr int kSuperGroupCols = 256;

// Quantized: w = scale * (level - zero) + offset, with one scale, zero and offset for each group of
// inputs. Levels and zeros are unsigned. Plain: w is stored as it is.
struct WeightFormat {
  int bits = 0;            // 4, 5, 6 or 8; 0 means plain.
  int group_size = 0;      // 16 or a multiple of 32. It divides the number of columns.
  bool has_zeros = false;  // When false, every zero is FixedZero().
  // Of plain weights; else the type that holds every scale and offset, or their outer factors,
  // exactly.
  DType type = DType::kF16;
  bool has_offsets = false;  // When false, every offset is 0. Excludes `has_zeros`.
  // Each scale and offset is a small integer times a factor of its super-group, so that a back end
  // can store it in a byte. Super-groups then divide the number of columns. With offsets, groups
  // are of 32.
  bool two_level = false;

  bool quantized() const { return bits != 0; }
  int FixedZero() const { return has_offsets ? 0 : 1 << (bits - 1); }
  // Of a row of WeightRows::values.
  size_t RowBytes(int cols) const {
    if (!quantized()) return static_cast<size_t>(cols) * SizeOf(type);
    return bits == 4 ? cols / 2 : cols;
  }
  int NumGroups(int cols) const { return quantized() ? cols / group_size : 0; }
  bool operator==(const WeightFormat&) const = default;
};

// A super-group's scales are scale * scale_steps[i], and its offsets offset * offset_steps[i].
struct SuperGroup {
  float scale;
  float offset;
  int8_t scale_steps[kSuperGroupCols / 16];    // From 0 to 63 if the format has offsets.
  uint8_t offset_steps[kSuperGroupCols / 16];  // From 0 to 63.
};

// Caller-owned room for consecutive rows, each array dense and row-major.
struct WeightRows {
  // [rows][RowBytes]: a byte a level, but two 4-bit levels share one, the low nibble first.
  uint8_t* values = nullptr;
  float* scales = nullptr;   // [rows][NumGroups]
  uint8_t* zeros = nullptr;  // [rows][NumGroups]; filled whatever has_zeros says.
  float* offsets = nullptr;  // [rows][NumGroups]; filled only if the format has them.
  // [rows][cols / kSuperGroupCols]: the factors of `scales` and `offsets`. Filled only if the
  // format is two-level and this is not null.
  SuperGroup* super_groups = nullptr;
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

  // Column i multiplies input input_order()[i]. Empty when the columns are in the inputs' order.
  virtual std::span<const int32_t> input_order() const { return {}; }

  // Decodes rows [begin, end). May be called from several threads at once.
  virtual void ReadRows(int begin, int end, const WeightRows& out) const = 0;

 private:
  int rows_;
  int cols_;
  WeightFormat format_;
};

// Room for `rows` rows of a matrix, in host memory.
class WeightRowBuffer {
 public:
  WeightRowBuffer(const WeightFormat& format, int rows, int cols)
      : values_(rows * format.RowBytes(cols)),
        scales_(static_cast<size_t>(rows) * format.NumGroups(cols)),
        zeros_(scales_.size()),
        offsets_(format.has_offsets ? scales_.size() : 0),
        super_groups_(format.two_level ? static_cast<size_t>(rows) * cols / kSuperGroupCols : 0) {}

  WeightRows rows() {
    return {values_.data(), scales_.data(), zeros_.data(), offsets_.data(), super_groups_.data()};
  }

 private:
  std::vector<uint8_t> values_;
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
  std::vector<float> offsets_;
  std::vector<SuperGroup> super_groups_;
};

}  // namespace nibble
