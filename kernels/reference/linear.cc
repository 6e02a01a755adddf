#include "kernels/reference/linear.h"

namespace nibble::reference {
namespace {

int Nibble(const uint8_t* bytes, size_t index, bool is_signed) {
  const int bits = (bytes[index / 2] >> (4 * (index % 2))) & 15;
  return is_signed && bits >= 8 ? bits - 16 : bits;
}

}  // namespace

void DequantizeInt4(const DequantizeInt4Params& params) {
  const DequantizeInt4Params& p = params;
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int col = 0; col < p.cols; ++col) {
      const int group = col / p.group_size;
      int zero = p.is_signed ? 0 : 8;
      if (p.zeros != nullptr) zero = Nibble(p.zeros, row * p.zero_stride + group, p.is_signed);
      const int level = Nibble(p.packed, row * p.packed_stride + col, p.is_signed) - zero;
      // 11 bits of scale times 5 of level are exact in a float.
      const float product = F16ToFloat(p.scales[row * p.scale_stride + group]) * level;
      p.out[row * p.out_stride + col] = FloatToF16(product);
    }
  }
}

std::vector<float> WeightRow(const WeightSource& weights, int row) {
  const WeightFormat& format = weights.format();
  WeightRowBuffer buffer(format, 1, weights.cols());
  const WeightRows read = buffer.rows();
  weights.ReadRows(row, row + 1, read);

  std::vector<float> result(weights.cols());
  for (int col = 0; col < weights.cols(); ++col) {
    float& weight = result[weights.input_order().empty() ? col : weights.input_order()[col]];
    if (format.quantized()) {
      const int level = format.bits == 4 ? Nibble(read.values, col, false) : read.values[col];
      const int group = col / format.group_size;
      weight = read.scales[group] * (level - read.zeros[group]);
      if (format.has_offsets) weight += read.offsets[group];
    } else {
      weight = LoadAs(format.type, read.values, col);
    }
  }
  return result;
}

std::vector<float> Linear(const WeightSource& weights, std::span<const float> in,
                          std::span<const float> bias) {
  const size_t cols = weights.cols();
  const size_t tokens = in.size() / cols;
  std::vector<float> out(tokens * weights.rows());
  for (int row = 0; row < weights.rows(); ++row) {
    const std::vector<float> weight_row = WeightRow(weights, row);
    const float* w = weight_row.data();
    for (size_t token = 0; token < tokens; ++token) {
      const float* x = &in[token * cols];
      double sum = bias.empty() ? 0 : bias[row];
      for (size_t col = 0; col < cols; ++col) sum += double{w[col]} * x[col];
      out[token * weights.rows() + row] = sum;
    }
  }
  return out;
}

}  // namespace nibble::reference
