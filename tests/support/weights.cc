#include "tests/support/weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nibble::test {

RandomWeights::RandomWeights(int rows, int cols, WeightFormat format, uint64_t seed)
    : WeightSource(rows, cols, format) {
  Random random(seed);
  const float spread = 1 / std::sqrt(static_cast<float>(cols));
  if (!format.quantized()) {
    values_.resize(rows * format.RowBytes(cols));
    for (size_t i = 0; i < static_cast<size_t>(rows) * cols; ++i) {
      StoreAs(format.type, values_.data(), i, spread * random.Normal());
    }
    return;
  }
  const int num_levels = 1 << format.bits;
  values_ = random.Bytes(rows * format.RowBytes(cols));
  if (format.bits > 4) {
    for (uint8_t& level : values_) level %= num_levels;
  }
  scales_.resize(static_cast<size_t>(rows) * format.NumGroups(cols));
  zeros_.resize(scales_.size());
  for (size_t i = 0; i < scales_.size(); ++i) {
    // One scale in eight is negative, as some checkpoints' are.
    const float sign = random.Int(0, 8) == 0 ? -1 : 1;
    scales_[i] = RoundTo(format.type, sign * (1.5F + 2 * random.Uniform()) * spread / num_levels);
    zeros_[i] = format.has_zeros ? random.Int(0, num_levels) : format.FixedZero();
    if (format.has_offsets) {
      offsets_.push_back(RoundTo(format.type, -scales_[i] * num_levels * random.Uniform()));
    }
  }
  if (format.two_level) FactorScales(random);
}

// Draws the scales and offsets anew, as products.
void RandomWeights::FactorScales(Random& random) {
  const int groups = kSuperGroupCols / format().group_size;
  const bool has_offsets = format().has_offsets;
  for (size_t first = 0; first < scales_.size(); first += groups) {
    SuperGroup& super = super_groups_.emplace_back();
    super.scale = RoundTo(format().type, scales_[first] / (has_offsets ? 40 : 80));
    if (has_offsets) super.offset = RoundTo(format().type, offsets_[first] / 32);
    for (int i = 0; i < groups; ++i) {
      super.scale_steps[i] = has_offsets ? random.Int(0, 64) : random.Int(-128, 128);
      scales_[first + i] = super.scale * super.scale_steps[i];
      if (!has_offsets) continue;
      super.offset_steps[i] = random.Int(0, 64);
      offsets_[first + i] = super.offset * super.offset_steps[i];
    }
  }
}

void RandomWeights::ShuffleInputs(uint64_t seed) {
  Random random(seed);
  input_order_.resize(cols());
  std::iota(input_order_.begin(), input_order_.end(), 0);
  for (int i = 1; i < cols(); ++i) std::swap(input_order_[i], input_order_[random.Int(0, i + 1)]);
}

void RandomWeights::ReadRows(int begin, int end, const WeightRows& out) const {
  const size_t row_bytes = format().RowBytes(cols());
  const size_t groups = format().NumGroups(cols());
  std::copy_n(values_.data() + begin * row_bytes, (end - begin) * row_bytes, out.values);
  std::copy_n(scales_.data() + begin * groups, (end - begin) * groups, out.scales);
  std::copy_n(zeros_.data() + begin * groups, (end - begin) * groups, out.zeros);
  if (format().has_offsets) {
    std::copy_n(offsets_.data() + begin * groups, (end - begin) * groups, out.offsets);
  }
  if (format().two_level && out.super_groups != nullptr) {
    const size_t supers = cols() / kSuperGroupCols;
    std::copy_n(super_groups_.data() + begin * supers, (end - begin) * supers, out.super_groups);
  }
}

std::string FormatName(const WeightFormat& format) {
  std::string type = format.type == DType::kF32   ? "f32"
                     : format.type == DType::kF16 ? "f16"
                                                  : "bf16";
  if (!format.quantized()) return type;
  return "int" + std::to_string(format.bits) + "_g" + std::to_string(format.group_size) +
         (format.has_zeros ? "_zeros" : "") + (format.has_offsets ? "_offsets" : "") +
         (format.two_level ? "_super_" : "_") + type;
}

}  // namespace nibble::test
