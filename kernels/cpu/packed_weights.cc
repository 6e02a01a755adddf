#include "kernels/cpu/packed_weights.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace nibble::cpu {
namespace {

// Enough rows to make a read worth its cost, and few enough to stay in the core's own cache.
constexpr int kRowsPerRead = 4 * kPanelRows;

size_t GroupHeaderBytes(const WeightFormat& format) {
  return static_cast<size_t>(kPanelRows) * (SizeOf(format.type) + (format.has_zeros ? 1 : 0));
}

size_t PanelBytes(const WeightSource& source) {
  const WeightFormat& format = source.format();
  return kPanelRows * format.RowBytes(source.cols()) +
         format.NumGroups(source.cols()) * GroupHeaderBytes(format);
}

size_t MatrixBytes(const WeightSource& source) {
  const size_t bytes = DivideUp(source.rows(), kPanelRows) * PanelBytes(source);
  return DivideUp<size_t>(bytes, kCacheLine) * kCacheLine;
}

// Reorders nibbles 01 23 45 67 into 04 15 26 37.
uint32_t PairNibbles(uint32_t word) {
  const uint32_t bytes = (word ^ word >> 8) & 0x0000FF00;
  word ^= bytes | bytes << 8;
  const uint32_t nibbles = (word ^ word >> 4) & 0x00F000F0;
  return word ^ (nibbles | nibbles << 4);
}

// Turns [row][word] into [word][row] for one panel's rows, converting each word.
template <typename Word, typename Convert>
void Interleave(const uint8_t* from, size_t row_bytes, size_t run_bytes, uint8_t* to,
                Convert convert) {
  for (size_t at = 0; at < run_bytes; at += sizeof(Word), to += kPanelRows * sizeof(Word)) {
    Word words[kPanelRows];
#pragma GCC unroll 16
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(&words[row], from + row * row_bytes + at, sizeof(Word));
    }
    for (Word& word : words) word = convert(word);
    std::memcpy(to, words, sizeof(words));
  }
}

void PackPlainPanel(const PackedMatrix& matrix, const uint8_t* values, uint8_t* to) {
  const size_t row_bytes = matrix.format.RowBytes(matrix.cols);
  const auto keep = [](auto word) { return word; };
  if (matrix.format.type == DType::kF32) {
    Interleave<uint32_t>(values, row_bytes, row_bytes, to, keep);
  } else {
    Interleave<uint16_t>(values, row_bytes, row_bytes, to, keep);
  }
}

void PackQuantizedPanel(const PackedMatrix& matrix, const WeightRows& rows, uint8_t* to) {
  const WeightFormat format = matrix.format;
  const size_t row_bytes = format.RowBytes(matrix.cols);
  const size_t run_bytes = format.RowBytes(format.group_size);
  const size_t num_groups = format.NumGroups(matrix.cols);
  for (size_t group = 0; group < num_groups; ++group) {
    uint8_t* zeros = to + kPanelRows * SizeOf(format.type);
    for (int row = 0; row < kPanelRows; ++row) {
      StoreAs(format.type, to, row, rows.scales[row * num_groups + group]);
      if (format.has_zeros) zeros[row] = rows.zeros[row * num_groups + group];
    }
    to += GroupHeaderBytes(format);
    const uint8_t* from = rows.values + group * run_bytes;
    if (format.bits == 4) {
      Interleave<uint32_t>(from, row_bytes, run_bytes, to,
                           [](uint32_t word) { return PairNibbles(word); });
    } else {
      Interleave<uint32_t>(from, row_bytes, run_bytes, to,
                           [](uint32_t word) { return word ^ 0x80808080; });
    }
    to += kPanelRows * run_bytes;
  }
}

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
};

void PackRows(const PackTask& task, RowBuffer& buffer) {
  const PackedMatrix& matrix = *task.matrix;
  const size_t row_bytes = matrix.format.RowBytes(matrix.cols);
  const size_t num_groups = matrix.format.NumGroups(matrix.cols);
  const int num_rows = std::min(kRowsPerRead, matrix.rows - task.first_row);
  if (num_rows % kPanelRows != 0) buffer = {};  // Fresh zeros pad the last panel.
  buffer.values.resize(kRowsPerRead * row_bytes);
  buffer.scales.resize(kRowsPerRead * num_groups);
  buffer.zeros.resize(kRowsPerRead * num_groups);
  const auto rows_from = [&](int row) {
    return WeightRows{buffer.values.data() + row * row_bytes,
                      buffer.scales.data() + row * num_groups,
                      buffer.zeros.data() + row * num_groups};
  };
  task.source->ReadRows(task.first_row, task.first_row + num_rows, rows_from(0));

  for (int row = 0; row < num_rows; row += kPanelRows) {
    uint8_t* panel = matrix.data + (task.first_row + row) / kPanelRows * matrix.panel_bytes;
    if (matrix.format.quantized()) {
      PackQuantizedPanel(matrix, rows_from(row), panel);
    } else {
      PackPlainPanel(matrix, rows_from(row).values, panel);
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

PackedWeights::PackedWeights(ThreadPool& pool, std::span<const WeightSource* const> sources)
    : memory_(MapArray<uint8_t>(SizeBytes(sources))) {
  std::vector<PackTask> tasks;
  uint8_t* next = memory_.get();
  for (const WeightSource* source : sources) {
    PackedMatrix& matrix = matrices_[source];
    if (matrix.data != nullptr) continue;
    matrix = {next, PanelBytes(*source), source->rows(), source->cols(), source->format()};
    next += MatrixBytes(*source);
    for (int row = 0; row < matrix.rows; row += kRowsPerRead) {
      tasks.push_back({source, &matrix, row});
    }
  }
  pool.ForRanges(static_cast<int>(tasks.size()), 1, [&](int begin, int end) {
    RowBuffer buffer;
    for (int i = begin; i < end; ++i) PackRows(tasks[i], buffer);
  });
}

void UnpackRow(const PackedMatrix& matrix, int row, float* out) {
  const WeightFormat& format = matrix.format;
  const uint8_t* at = matrix.data + row / kPanelRows * matrix.panel_bytes;
  const int lane = row % kPanelRows;
  if (!format.quantized()) {
    for (int col = 0; col < matrix.cols; ++col) {
      out[col] = LoadAs(format.type, at, col * kPanelRows + lane);
    }
    return;
  }
  for (int group = 0; group < format.NumGroups(matrix.cols); ++group) {
    const float scale = LoadAs(format.type, at, lane);
    const int zero =
        format.has_zeros ? at[kPanelRows * SizeOf(format.type) + lane] : 1 << (format.bits - 1);
    at += GroupHeaderBytes(format);
    const uint8_t* words = at + lane * 4;
    for (int col = 0; col < format.group_size; ++col) {
      const int level = format.bits == 4 ? words[col / 8 * kCacheLine + col % 4] >> (col & 4) & 15
                                         : words[col / 4 * kCacheLine + col % 4] ^ 0x80;
      *out++ = scale * static_cast<float>(level - zero);
    }
    at += kPanelRows * format.RowBytes(format.group_size);
  }
}

}  // namespace nibble::cpu
