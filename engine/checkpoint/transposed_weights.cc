#include "engine/checkpoint/transposed_weights.h"

#include <algorithm>
#include <cstring>

namespace nibble {
namespace {

// The file's data may lie at any alignment.
template <typename T>
T ElementAt(const uint8_t* data, size_t index) {
  T element;
  std::memcpy(&element, data + index * sizeof(T), sizeof(T));
  return element;
}

float FloatAt(const uint8_t* data, size_t index, DType type) {
  if (type == DType::kF32) return ElementAt<float>(data, index);
  const auto bits = ElementAt<uint16_t>(data, index);
  return type == DType::kF16 ? F16ToFloat(bits) : BF16ToFloat(bits);
}

WeightFormat TransposedFormat(const TensorStore& store, const std::string& layer, int rows,
                              int cols, const TransposedScheme& scheme) {
  const Tensor& levels = store.Peek(layer + ".qweight");
  WeightFormat format = scheme.Format(cols);
  CheckWholeGroups(levels, cols, format.group_size);
  if (rows * scheme.bits % 32 != 0) {
    levels.Refuse("has " + std::to_string(rows) + " outputs, which do not fill whole words");
  }
  format.type = store.Peek(layer + ".scales").FloatType();
  return format;
}

}  // namespace

TransposedWeights::TransposedWeights(TensorStore& store, const std::string& layer, int rows,
                                     int cols, const TransposedScheme& scheme,
                                     const TensorShape& levels_shape)
    : WeightSource(rows, cols, TransposedFormat(store, layer, rows, cols, scheme)),
      scheme_(scheme) {
  const int groups = format().NumGroups(cols);
  levels_ = TakePackedWords(store, layer + ".qweight", levels_shape).Map();
  scales_ = store.Take(layer + ".scales", {groups, rows}).Map();
  zeros_tensor_ = TakePackedWords(store, layer + ".qzeros", {groups, rows * scheme.bits / 32});
  zeros_ = zeros_tensor_.Map();
}

void TransposedWeights::ReadRows(int begin, int end, const WeightRows& out) const {
  ReadLevels(begin, end, out.values);
  const size_t groups = format().NumGroups(cols());
  // A few rows at a time, so that what is written down the columns stays in the cache.
  for (int first = begin; first < end; first += kStripRows) {
    const int last = std::min(first + kStripRows, end);
    ReadScales(first, last, out.scales + (first - begin) * groups);
    ReadZeros(first, last, out.zeros + (first - begin) * groups);
  }
}

// Goes through a tile that fits the first cache, so that both sides move whole cache lines.
void TransposedWeights::ReadLevels(int begin, int end, uint8_t* out) const {
  constexpr int kTileWords = 32;
  const size_t row_bytes = format().RowBytes(cols());
  const int row_words = row_bytes / sizeof(uint32_t);
  std::array<Strip, kTileWords> tile;
  for (int word = 0; word < row_words; word += kTileWords) {
    const int words = std::min(kTileWords, row_words - word);
    for (int first = begin / 8 * 8; first < end; first += kStripRows) {
      const int count = std::min(kStripRows, rows() - first);
      for (int i = 0; i < words; ++i) ReadStrip(word + i, first, count, tile[i]);
      for (int row = std::max(first, begin); row < std::min(first + count, end); ++row) {
        uint8_t* to = out + (row - begin) * row_bytes + word * sizeof(uint32_t);
        for (int i = 0; i < words; ++i) {
          std::memcpy(to + i * sizeof(uint32_t), &tile[i][row - first], sizeof(uint32_t));
        }
      }
    }
  }
}

void TransposedWeights::ReadScales(int begin, int end, float* out) const {
  const size_t groups = format().NumGroups(cols());
  for (size_t group = 0; group < groups; ++group) {
    for (int row = begin; row < end; ++row) {
      out[(row - begin) * groups + group] =
          FloatAt(scales_.get(), group * rows() + row, format().type);
    }
  }
}

void TransposedWeights::ReadZeros(int begin, int end, uint8_t* out) const {
  const int bits = scheme_.bits;
  const int rows_per_word = 32 / bits;
  const size_t row_words = rows() / rows_per_word;
  const size_t groups = format().NumGroups(cols());
  for (int row = begin; row < end; ++row) {
    const size_t column = row / rows_per_word;
    const int shift = scheme_.zero_fields[row % rows_per_word] * bits;
    for (size_t group = 0; group < groups; ++group) {
      const auto word = ElementAt<uint32_t>(zeros_.get(), group * row_words + column);
      const int zero = ((word + scheme_.zeros_addend) >> shift) & ((1 << bits) - 1);
      if (scheme_.symmetric && zero != 1 << (bits - 1)) {
        zeros_tensor_.Refuse("holds the zero point " + std::to_string(zero) +
                             ", so `sym` or `checkpoint_format` is wrong in the settings");
      }
      *out++ = zero;
    }
  }
}

}  // namespace nibble
