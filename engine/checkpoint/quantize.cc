#include "engine/checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "engine/base/error.h"

namespace nibble {
namespace {

// The loops over a group have fixed lengths, no branches and only local arrays, which is what lets
// the compiler vectorize them at -O2 for the baseline instruction set.
constexpr int kQuantizerGroup = 32;
using GroupValues = std::array<float, kQuantizerGroup>;
using GroupLevels = std::array<uint8_t, kQuantizerGroup>;

// Plain rows are read in pieces of about this size, which stay in the L2 cache.
constexpr size_t kQuantizerPieceBytes = 128 << 10;

GroupValues LoadGroupValues(DType type, const uint8_t* stored) {
  GroupValues values;
  if (type == DType::kF32) {
    std::memcpy(values.data(), stored, sizeof(values));
    return values;
  }
  std::array<uint16_t, kQuantizerGroup> halves;
  std::memcpy(halves.data(), stored, sizeof(halves));
  if (type == DType::kBF16) {
    for (int i = 0; i < kQuantizerGroup; ++i) values[i] = BF16ToFloat(halves[i]);
  } else {
    for (int i = 0; i < kQuantizerGroup; ++i) values[i] = F16ToFloat(halves[i]);
  }
  return values;
}

struct GroupRange {
  float low = 0;
  float high = 0;
};

// The range includes zero, so that zero has a level. It is NaN if a value is not finite.
GroupRange FindGroupRange(const GroupValues& values) {
  // A floating-point reduction is not vectorized, but independent lanes are.
  constexpr int kLanes = 4;
  std::array<float, kLanes> low{};
  std::array<float, kLanes> high{};
  std::array<float, kLanes> poison{};
  for (int i = 0; i < kQuantizerGroup; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float value = values[i + lane];
      low[lane] = low[lane] < value ? low[lane] : value;
      high[lane] = high[lane] > value ? high[lane] : value;
      poison[lane] += value * 0;
    }
  }
  const float zero_or_nan = (poison[0] + poison[1]) + (poison[2] + poison[3]);
  return {std::min(std::min(low[0], low[1]), std::min(low[2], low[3])) + zero_or_nan,
          std::max(std::max(high[0], high[1]), std::max(high[2], high[3])) + zero_or_nan};
}

// Floats near 1.5 * 2^23 are 1 apart, so the addition rounds (ties to even) and leaves the integer
// in the low bits.
int16_t RoundToLevel(float value) {
  return static_cast<int16_t>(std::bit_cast<uint32_t>(value + 0x1.8p23F));
}

GroupLevels ChooseLevels(const GroupValues& values, float inverse_scale, int16_t zero,
                         int16_t lowest, int16_t highest) {
  GroupLevels levels;
  for (int i = 0; i < kQuantizerGroup; ++i) {
    const int16_t level = RoundToLevel(values[i] * inverse_scale) + zero;
    const int16_t raised = level > lowest ? level : lowest;
    levels[i] = raised < highest ? raised : highest;
  }
  return levels;
}

// Levels are chosen against the scale as it will be stored, not the exact one.
float StoredScale(float scale) { return F16ToFloat(FloatToF16(scale)); }
float InverseScale(float scale) { return scale > 0 ? 1 / scale : 0; }

void QuantizeGroupToInt4(const GroupValues& values, const WeightRows& out) {
  const GroupRange range = FindGroupRange(values);
  *out.scales = StoredScale((range.high - range.low) / 15);
  const float inverse = InverseScale(*out.scales);
  *out.zeros = std::min<int16_t>(RoundToLevel(-range.low * inverse), 15);
  const GroupLevels levels = ChooseLevels(values, inverse, *out.zeros, 0, 15);
  std::array<uint8_t, kQuantizerGroup / 2> packed;
  for (size_t i = 0; i < packed.size(); ++i) packed[i] = levels[2 * i] | levels[2 * i + 1] << 4;
  std::memcpy(out.values, packed.data(), sizeof(packed));
}

void QuantizeGroupToInt8(const GroupValues& values, const WeightRows& out) {
  const GroupRange range = FindGroupRange(values);
  *out.scales = StoredScale(std::max(range.high, -range.low) / 127);
  *out.zeros = 128;
  const GroupLevels levels = ChooseLevels(values, InverseScale(*out.scales), 128, 1, 255);
  std::memcpy(out.values, levels.data(), sizeof(levels));
}

class QuantizingWeights final : public WeightSource {
 public:
  QuantizingWeights(std::shared_ptr<const WeightSource> plain, int bits, std::string layer)
      : WeightSource(plain->rows(), plain->cols(), {bits, kQuantizerGroup, bits == 4, DType::kF16}),
        plain_(std::move(plain)),
        layer_(std::move(layer)) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    const size_t row_bytes = plain_->format().RowBytes(cols());
    const int piece_rows = std::min<size_t>(kQuantizerPieceBytes / row_bytes + 1, end - begin);
    std::vector<uint8_t> piece(piece_rows * row_bytes);
    WeightRows next = out;
    for (int row = begin; row < end; row += piece_rows) {
      const int count = std::min(piece_rows, end - row);
      plain_->ReadRows(row, row + count, {.values = piece.data()});
      next = QuantizeGroups(piece.data(), count * format().NumGroups(cols()), next);
    }
  }

 private:
  // Returns where the next group goes.
  WeightRows QuantizeGroups(const uint8_t* stored, int count, WeightRows out) const {
    const DType type = plain_->format().type;
    const int bits = format().bits;
    for (int group = 0; group < count; ++group) {
      const GroupValues values = LoadGroupValues(type, stored);
      if (bits == 4) {
        QuantizeGroupToInt4(values, out);
      } else {
        QuantizeGroupToInt8(values, out);
      }
      if (!std::isfinite(*out.scales)) {
        throw Error(ErrorKind::kBadModel,
                    "cannot quantize " + layer_ + ": a weight is not finite, or too large");
      }
      stored += kQuantizerGroup * SizeOf(type);
      out = {out.values + kQuantizerGroup * bits / 8, out.scales + 1, out.zeros + 1};
    }
    return out;
  }

  std::shared_ptr<const WeightSource> plain_;
  std::string layer_;
};

}  // namespace

std::shared_ptr<const WeightSource> Quantize(std::shared_ptr<const WeightSource> weights,
                                             Quantization quantization, const std::string& layer) {
  if (quantization == Quantization::kNone || weights->format().quantized() ||
      weights->cols() % kQuantizerGroup != 0) {
    return weights;
  }
  const int bits = quantization == Quantization::kInt4 ? 4 : 8;
  return std::make_shared<QuantizingWeights>(std::move(weights), bits, layer);
}

}  // namespace nibble
