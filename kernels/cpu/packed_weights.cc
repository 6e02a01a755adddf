#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace nibble::cpu {
namespace {

// Enough rows to make a read worth its cost, and few enough to stay in the core's own cache.
constexpr int kRowsPerRead = 4 * kPanelRows;

size_t PanelBytes(const WeightSource& source) {
  const WeightFormat& format = source.format();
  const size_t cols = source.cols();
  if (!format.quantized()) return kPanelRows * format.RowBytes(source.cols());
  return kPanelRows * cols * format.bits / 8 + cols / format.group_size * GroupBytes(format) +
         cols / kSuperGroupCols * SuperGroupBytes(format);
}

size_t MatrixBytes(const WeightSource& source) {
  const size_t bytes = DivideUp(source.rows(), kPanelRows) * PanelBytes(source);
  return DivideUp<size_t>(bytes, kCacheLine) * kCacheLine;
}

// One word of each of four rows.
using FourWords = uint32_t __attribute__((vector_size(16)));
using FourFloats = float __attribute__((vector_size(16)));

// FloatToF16 for values that need no rounding.
void StoreExactF16(FourFloats values, uint8_t* to) {
  const auto bits = reinterpret_cast<FourWords>(values);
  const FourWords body = bits & 0x7FFFFFFF;
  const auto size = reinterpret_cast<FourFloats>(body);
  const FourWords normal = (size < 65536 ? body - (112U << 23) : body) >> 13 & 0x7FFF;
  const FourWords subnormal = reinterpret_cast<FourWords>(size + 0.5F) & 0x3FF;
  using FourHalves = uint16_t __attribute__((vector_size(8)));
  const FourHalves halves = __builtin_convertvector(
      (bits >> 16 & 0x8000) | (size < 0x1p-14F ? subnormal : normal), FourHalves);
  std::memcpy(to, &halves, sizeof(halves));
}

// Reads four words from each of four rows, and gives word i of all rows as words[i].
void LoadTransposed(const uint8_t* from, size_t row_bytes, FourWords* words) {
  FourWords rows[4];
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) std::memcpy(&rows[row], from + row * row_bytes, 16);
  const FourWords low[] = {__builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5),
                           __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5)};
  const FourWords high[] = {__builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7),
                            __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7)};
  words[0] = __builtin_shufflevector(low[0], low[1], 0, 1, 4, 5);
  words[1] = __builtin_shufflevector(low[0], low[1], 2, 3, 6, 7);
  words[2] = __builtin_shufflevector(high[0], high[1], 0, 1, 4, 5);
  words[3] = __builtin_shufflevector(high[0], high[1], 2, 3, 6, 7);
}

// Reorders nibbles 01 23 45 67 into 04 15 26 37.
FourWords PairNibbles(FourWords words) {
  const FourWords bytes = (words ^ words >> 8) & 0x0000FF00;
  words ^= bytes | bytes << 8;
  const FourWords nibbles = (words ^ words >> 4) & 0x00F000F0;
  return words ^ (nibbles | nibbles << 4);
}

// Uses up the runs.
template <int kRuns, int kBits>
void CutRuns(FourWords (&runs)[kRuns], FourWords (&lines)[kBits]) {
#pragma GCC unroll 8
  for (int run = 0; run < kRuns; ++run) {
#pragma GCC unroll 3
    for (const LevelPiece& piece : kLevelPieces<kBits>[run]) {
      lines[piece.line] |= (runs[run] & 0x01010101U * ((1U << piece.width) - 1)) << piece.shift;
      runs[run] >>= piece.width;
    }
  }
}

// Four rows' part of a block's lines.
template <int kBits>
void CutIntoLines(const uint8_t* from, size_t row_bytes, FourWords (&lines)[kBits]) {
  if constexpr (kBits == 4) {
    LoadTransposed(from, row_bytes, lines);
#pragma GCC unroll 4
    for (FourWords& line : lines) line = PairNibbles(line);
  } else {
    FourWords runs[kBlockRuns];
    LoadTransposed(from, row_bytes, runs);
    LoadTransposed(from + kBlockCols / 2, row_bytes, runs + kBlockRuns / 2);
    CutRuns(runs, lines);
  }
}

template <int kBits>
void PackLevels(const uint8_t* from, size_t row_bytes, uint8_t* to) {
  for (int row = 0; row < kPanelRows; row += 4) {
    FourWords lines[kBits] = {};
    CutIntoLines(from + row * row_bytes, row_bytes, lines);
#pragma GCC unroll 8
    for (int line = 0; line < kBits; ++line) {
      std::memcpy(to + line * kCacheLine + row * kRunCols, &lines[line], sizeof(FourWords));
    }
  }
}

// Turns [row][col] into [col][row].
template <typename Word>
void PackPlainPanel(const uint8_t* from, size_t row_bytes, uint8_t* to) {
  for (size_t at = 0; at < row_bytes; at += sizeof(Word), to += kPanelRows * sizeof(Word)) {
    Word words[kPanelRows];
#pragma GCC unroll 16
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(&words[row], from + row * row_bytes + at, sizeof(Word));
    }
    std::memcpy(to, words, sizeof(words));
  }
}

// Writes the stream of one quantized panel.
class PanelWriter {
 public:
  PanelWriter(const PackedMatrix& matrix, const WeightRows& rows, uint8_t* to)
      : format_(matrix.format),
        cols_(matrix.cols),
        num_groups_(format_.NumGroups(cols_)),
        rows_(rows),
        to_(to) {}

  void Write() {
    const auto pack_levels = format_.bits == 4   ? PackLevels<4>
                             : format_.bits == 5 ? PackLevels<5>
                             : format_.bits == 6 ? PackLevels<6>
                                                 : PackLevels<8>;
    for (int col = 0, group = 0; col < cols_; col += kBlockCols) {
      if (format_.two_level && col % kSuperGroupCols == 0) WriteSuperGroup(col);
      for (; group * format_.group_size < col + kBlockCols; ++group) WriteGroup(group);
      pack_levels(rows_.values + format_.RowBytes(col), format_.RowBytes(cols_), to_);
      to_ += format_.bits * kCacheLine;
    }
  }

 private:
  template <typename OfRow>
  void WriteFactors(OfRow of_row) {
    const DType type = format_.type;
    uint8_t* to = std::exchange(to_, to_ + FactorBytes(format_.type));
    if (type != DType::kF16) {
      for (int row = 0; row < kPanelRows; ++row) StoreAs(type, to, row, of_row(row));
      return;
    }
    for (int row = 0; row < kPanelRows; row += 4) {
      StoreExactF16(FourFloats{of_row(row), of_row(row + 1), of_row(row + 2), of_row(row + 3)},
                    to + row * sizeof(uint16_t));
    }
  }

  template <typename OfRow>
  void WriteBytes(OfRow of_row) {
    uint8_t* to = std::exchange(to_, to_ + kPanelRows);
    for (int row = 0; row < kPanelRows; ++row) to[row] = of_row(row);
  }

  void WriteSuperGroup(int col) {
    const SuperGroup* supers = rows_.super_groups + col / kSuperGroupCols;
    const size_t stride = cols_ / kSuperGroupCols;
    WriteFactors([=](int row) { return supers[row * stride].scale; });
    if (!format_.has_offsets) return;
    WriteFactors([=](int row) { return supers[row * stride].offset; });
    WritePairedSteps(supers, stride);
  }

  void WritePairedSteps(const SuperGroup* supers, size_t stride) {
    PairedSteps steps;
    for (int row = 0; row < kPanelRows; ++row, supers += stride) {
#pragma GCC unroll 8
      for (int block = 0; block < kSuperGroupBlocks; ++block) {
        steps[block][0][row] = supers->scale_steps[block];
        steps[block][1][row] = supers->offset_steps[block];
      }
    }
    const auto* bytes = reinterpret_cast<const uint8_t*>(steps);
    uint8_t* to = std::exchange(to_, to_ + kPairedStepsBytes);
    for (int at = 0; at < kCacheLine; at += sizeof(FourWords)) {
      FourWords runs[kStepRuns];
      for (int run = 0; run < kStepRuns; ++run) {
        std::memcpy(&runs[run], bytes + run * kCacheLine + at, sizeof(FourWords));
      }
      FourWords lines[kStepBits] = {};  // Enough for a block, of which these runs are half.
      CutRuns(runs, lines);
      for (int line = 0; line < kPairedStepsBytes / kCacheLine; ++line) {
        std::memcpy(to + line * kCacheLine + at, &lines[line], sizeof(FourWords));
      }
    }
  }

  void WriteSteps(int col) {
    const SuperGroup* supers = rows_.super_groups + col / kSuperGroupCols;
    const size_t stride = cols_ / kSuperGroupCols;
    const int i = col % kSuperGroupCols / format_.group_size;
    WriteBytes([=](int row) { return supers[row * stride].scale_steps[i]; });
  }

  void WriteGroup(int group) {
    if (HasPairedSteps(format_)) return;
    const auto of = [group, stride = num_groups_](const auto* values) {
      return [=](int row) { return values[row * stride + group]; };
    };
    if (format_.two_level) {
      WriteSteps(group * format_.group_size);
    } else {
      WriteFactors(of(rows_.scales));
      if (format_.has_offsets) WriteFactors(of(rows_.offsets));
    }
    if (format_.has_zeros) WriteBytes(of(rows_.zeros));
  }

  const WeightFormat format_;
  const int cols_;
  const size_t num_groups_;
  const WeightRows rows_;
  uint8_t* to_;
};

// `byte` is the level's place in the first line.
int JoinPieces(const LevelPiece (&pieces)[3], const uint8_t* byte) {
  int level = 0;
  int filled = 0;
  for (const LevelPiece& piece : pieces) {
    level |= (byte[piece.line * kCacheLine] >> piece.shift & ((1 << piece.width) - 1)) << filled;
    filled += piece.width;
  }
  return level;
}

// Follows one row through the stream of a quantized panel.
class PanelRowReader {
 public:
  PanelRowReader(const WeightFormat& format, const uint8_t* panel, int lane)
      : format_(format), at_(panel), lane_(lane) {}

  void Read(int cols, float* out) {
    const int span = std::min(format_.group_size, kBlockCols);
    Group groups[2];
    for (int col = 0; col < cols; col += kBlockCols, at_ += format_.bits * kCacheLine) {
      if (format_.two_level && col % kSuperGroupCols == 0) NextSuperGroup();
      for (int i = 0; i < kBlockCols; i += span) {
        if ((col + i) % format_.group_size == 0) groups[i / span] = NextGroup();
      }
      for (int i = 0; i < kBlockCols; ++i) {
        const Group& group = groups[i < span ? 0 : 1];
        out[col + i] = group.scale * static_cast<float>(Level(i) - group.zero);
        if (format_.has_offsets) out[col + i] += group.offset;
      }
    }
  }

 private:
  struct Group {
    float scale = 0;
    float offset = 0;
    int zero = 0;
  };

  uint8_t NextByte() { return std::exchange(at_, at_ + kPanelRows)[lane_]; }

  float NextFactor() {
    return LoadAs(format_.type, std::exchange(at_, at_ + FactorBytes(format_.type)), lane_);
  }

  Group NextFactors() { return {NextFactor(), format_.has_offsets ? NextFactor() : 0}; }

  void NextSuperGroup() {
    super_group_ = NextFactors();
    if (!format_.has_offsets) return;
    paired_steps_ = std::exchange(at_, at_ + kPairedStepsBytes);
    next_step_ = lane_;
  }

  float NextPairedStep() {
    const int index = std::exchange(next_step_, next_step_ + kPanelRows);
    return static_cast<float>(JoinPieces(kLevelPieces<kStepBits>[index / kCacheLine],
                                         paired_steps_ + index % kCacheLine));
  }

  Group NextSteps() {
    if (!format_.has_offsets) return {super_group_.scale * static_cast<int8_t>(NextByte())};
    return {super_group_.scale * NextPairedStep(), super_group_.offset * NextPairedStep()};
  }

  Group NextGroup() {
    Group group = format_.two_level ? NextSteps() : NextFactors();
    group.zero = format_.has_zeros ? NextByte() : format_.FixedZero();
    return group;
  }

  int Level(int col) const {
    const BlockPieces& pieces = format_.bits == 4   ? kLevelPieces<4>
                                : format_.bits == 5 ? kLevelPieces<5>
                                : format_.bits == 6 ? kLevelPieces<6>
                                                    : kLevelPieces<8>;
    return JoinPieces(pieces[col / kRunCols], at_ + lane_ * kRunCols + col % kRunCols);
  }

  const WeightFormat format_;
  const uint8_t* at_;
  const int lane_;
  Group super_group_;
  const uint8_t* paired_steps_ = nullptr;
  int next_step_ = 0;  // An index into the bytes of PairedSteps.
};

struct PackTask {
  const WeightSource* source;
  const PackedMatrix* matrix;
  int first_row;
};

// One thread's room for decoded rows.
struct RowBuffer {
  std::vector<uint8_t> values;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
  std::vector<float> offsets;
  std::vector<SuperGroup> super_groups;
};

void PackRows(const PackTask& task, RowBuffer& buffer) {
  const PackedMatrix& matrix = *task.matrix;
  const WeightFormat& format = matrix.format;
  const size_t row_bytes = format.RowBytes(matrix.cols);
  const size_t num_groups = format.NumGroups(matrix.cols);
  const int num_rows = std::min(kRowsPerRead, matrix.rows - task.first_row);
  if (num_rows % kPanelRows != 0) buffer = {};  // Fresh zeros pad the last panel.
  const auto rows_from = [&](int row) {
    const auto part = [row](auto& array, size_t width) {
      if (array.size() < kRowsPerRead * width) array.resize(kRowsPerRead * width);
      return array.data() + row * width;
    };
    return WeightRows{
        part(buffer.values, row_bytes), part(buffer.scales, num_groups),
        part(buffer.zeros, num_groups), part(buffer.offsets, format.has_offsets ? num_groups : 0),
        part(buffer.super_groups, format.two_level ? matrix.cols / kSuperGroupCols : 0)};
  };
  task.source->ReadRows(task.first_row, task.first_row + num_rows, rows_from(0));

  for (int row = 0; row < num_rows; row += kPanelRows) {
    uint8_t* panel = matrix.data + (task.first_row + row) / kPanelRows * matrix.panel_stride;
    if (format.quantized()) {
      PanelWriter(matrix, rows_from(row), panel).Write();
    } else if (format.type == DType::kF32) {
      PackPlainPanel<uint32_t>(rows_from(row).values, row_bytes, panel);
    } else {
      PackPlainPanel<uint16_t>(rows_from(row).values, row_bytes, panel);
    }
  }
}

}  // namespace

size_t PackedWeights::SizeBytes(std::span<const WeightSource* const> sources) {
  size_t bytes = 0;
  for (auto source = sources.begin(); source != sources.end(); ++source) {
    if (std::find(sources.begin(), source, *source) == source) bytes += MatrixBytes(**source);
  }
  return bytes;
}

PackedWeights::PackedWeights(ThreadPool& pool, std::span<const WeightSource* const> sources,
                             const Partners& partners)
    : size_bytes_(SizeBytes(sources)), memory_(MapArray<uint8_t>(size_bytes_)) {
  std::vector<PackTask> tasks;
  uint8_t* next = memory_.get();
  const auto place = [&](const WeightSource* source, uint8_t* data, size_t panel_stride) {
    PackedMatrix& matrix = matrices_[source];
    matrix = {data, panel_stride, source->rows(), source->cols(), source->format()};
    next += MatrixBytes(*source);
    for (int row = 0; row < matrix.rows; row += kRowsPerRead) {
      tasks.push_back({source, &matrix, row});
    }
  };
  for (const WeightSource* source : sources) {
    if (matrices_.contains(source)) continue;
    const auto found = partners.find(source);
    if (found == partners.end() || matrices_.contains(found->second)) {
      place(source, next, PanelBytes(*source));
      continue;
    }
    const size_t stride = PanelBytes(*source) + PanelBytes(*found->second);
    uint8_t* second = next + PanelBytes(*source);
    place(source, next, stride);
    place(found->second, second, stride);
  }
  pool.ForRanges(static_cast<int>(tasks.size()), 1, [&](int begin, int end) {
    RowBuffer buffer;
    for (int i = begin; i < end; ++i) PackRows(tasks[i], buffer);
  });
}

void UnpackRow(const PackedMatrix& matrix, int row, float* out) {
  const uint8_t* panel = matrix.data + row / kPanelRows * matrix.panel_stride;
  const int lane = row % kPanelRows;
  if (matrix.format.quantized()) {
    PanelRowReader(matrix.format, panel, lane).Read(matrix.cols, out);
    return;
  }
  for (int col = 0; col < matrix.cols; ++col) {
    out[col] = LoadAs(matrix.format.type, panel, col * kPanelRows + lane);
  }
}

}  // namespace nibble::cpu
