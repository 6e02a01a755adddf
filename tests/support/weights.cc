#include "tests/support/weights.h"

#include <algorithm>
#include <cmath>

#include "tests/support/random.h"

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
  scales_.resize(static_cast<size_t>(rows) * format.NumGroups(cols));
  zeros_.resize(scales_.size());
  for (size_t i = 0; i < scales_.size(); ++i) {
    // One scale in eight is negative, as some checkpoints' are.
    const float sign = random.Int(0, 8) == 0 ? -1 : 1;
    scales_[i] = RoundTo(format.type, sign * (1.5F + 2 * random.Uniform()) * spread / num_levels);
    zeros_[i] = format.has_zeros ? random.Int(0, num_levels) : num_levels / 2;
  }
}

void RandomWeights::ReadRows(int begin, int end, const WeightRows& out) const {
  const size_t row_bytes = format().RowBytes(cols());
  const size_t groups = format().NumGroups(cols());
  std::copy_n(values_.data() + begin * row_bytes, (end - begin) * row_bytes, out.values);
  std::copy_n(scales_.data() + begin * groups, (end - begin) * groups, out.scales);
  std::copy_n(zeros_.data() + begin * groups, (end - begin) * groups, out.zeros);
}

std::string FormatName(const WeightFormat& format) {
  std::string type = format.type == DType::kF32   ? "f32"
                     : format.type == DType::kF16 ? "f16"
                                                  : "bf16";
  if (!format.quantized()) return type;
  return "int" + std::to_string(format.bits) + "_g" + std::to_string(format.group_size) +
         (format.has_zeros ? "_zeros_" : "_") + type;
}

}  // namespace nibble::test
