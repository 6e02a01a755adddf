#include "engine/checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "engine/base/error.h"

namespace nibble {
namespace {

// The loops over a group have fixed lengths, no branches and no aliasing, which is what lets
// the compiler vectorize them at -O2 for the baseline instruction set.
constexpr int kQuantizerGroup = 32;
using GroupValues = std::array<float, kQuantizerGroup>;
using GroupLevels = std::array<uint8_t, kQuantizerGroup>;

// Plain rows are read in pieces of about this size, which stay in the L2 cache.
constexpr size_t kQuantizerPieceBytes = 128 << 10;

// F16ToFloat without its branch, and without the subnormal operands that stall some processors.
float WidenHalf(uint16_t bits) {
  const int32_t body = (bits & 0x7FFF) << 13;
  const int32_t subnormal = -static_cast<int32_t>(body < 0x0400 << 13);
  const int32_t not_finite = -static_cast<int32_t>(body >= 0x7C00 << 13);
  // A subnormal is read with the lowest exponent and a leading one, which is then taken off.
  const int32_t rebiased = body + (112 << 23) + (subnormal & 1 << 23) + (not_finite & 112 << 23);
  const float magnitude =
      std::bit_cast<float>(rebiased) - std::bit_cast<float>(subnormal & 113 << 23);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | uint32_t{bits & 0x8000U} << 16);
}

void LoadGroupValues(DType type, const uint8_t* __restrict stored, GroupValues& __restrict values) {
  const auto half = [stored](int i) {
    uint16_t bits;
    std::memcpy(&bits, stored + i * sizeof(bits), sizeof(bits));
    return bits;
  };
  if (type == DType::kBF16) {
#pragma GCC unroll 4
    for (int i = 0; i < kQuantizerGroup; ++i) values[i] = BF16ToFloat(half(i));
  } else if (type == DType::kF16) {
    for (int i = 0; i < kQuantizerGroup; ++i) values[i] = WidenHalf(half(i));
  } else {
    std::memcpy(values.data(), stored, sizeof(values));
  }
}

// std::min and std::max return references, and compile to branches that cannot be predicted.
float Lesser(float a, float b) { return a < b ? a : b; }
float Greater(float a, float b) { return a > b ? a : b; }

struct GroupRange {
  float low = 0;
  float high = 0;
};

// The range includes zero, so that zero has a level. Its top is NaN if a value is not finite.
GroupRange FindGroupRange(const GroupValues& values) {
  // A floating-point reduction is not vectorized, but independent lanes are.
  constexpr int kLanes = 4;
  std::array<float, kLanes> low;
  std::array<float, kLanes> high;
  for (int lane = 0; lane < kLanes; ++lane) {
    float least = 0;
    float most = 0;
    float sum = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kQuantizerGroup; i += kLanes) {
      const float value = values[i + lane];
      least = Lesser(least, value);
      most = Greater(most, value);
      sum += value;
    }
    low[lane] = least;
    high[lane] = most + sum * 0;
  }
  const float zero_or_nan = ((high[0] + high[1]) + (high[2] + high[3])) * 0;
  return {Lesser(Lesser(low[0], low[1]), Lesser(low[2], low[3])),
          Greater(Greater(high[0], high[1]), Greater(high[2], high[3])) + zero_or_nan};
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

template <int kBits>
void ChooseScaleAndZero(const GroupRange& range, float& scale, uint8_t& zero) {
  if constexpr (kBits == 4) {
    scale = StoredScale((range.high - range.low) / 15);
    zero = std::min<int16_t>(RoundToLevel(-range.low * InverseScale(scale)), 15);
  } else {
    scale = StoredScale(Greater(-range.low, range.high) / 127);
    zero = 128;
  }
}

template <int kBits>
void StoreLevels(const GroupValues& values, float scale, uint8_t zero, uint8_t* __restrict out) {
  if constexpr (kBits == 4) {
    const GroupLevels levels = ChooseLevels(values, InverseScale(scale), zero, 0, 15);
    for (int i = 0; i < kQuantizerGroup / 2; ++i) out[i] = levels[2 * i] | levels[2 * i + 1] << 4;
  } else {
    const GroupLevels levels = ChooseLevels(values, InverseScale(scale), zero, 1, 255);
    std::memcpy(out, levels.data(), sizeof(levels));
  }
}

// A group's work is one long chain of dependent operations. Taking each step for a batch of groups
// lets the processor overlap the chains.
template <int kBits>
void QuantizeGroups(DType type, const uint8_t* stored, size_t count, const WeightRows& out) {
  constexpr size_t kBatch = 32;
  std::array<GroupValues, kBatch> values;
  std::array<GroupRange, kBatch> ranges;
  for (size_t first = 0; first < count; first += kBatch) {
    const size_t size = std::min(kBatch, count - first);
    for (size_t i = 0; i < size; ++i) {
      LoadGroupValues(type, stored + (first + i) * kQuantizerGroup * SizeOf(type), values[i]);
    }
    for (size_t i = 0; i < size; ++i) ranges[i] = FindGroupRange(values[i]);
    for (size_t i = 0; i < size; ++i) {
      ChooseScaleAndZero<kBits>(ranges[i], out.scales[first + i], out.zeros[first + i]);
    }
    for (size_t i = 0; i < size; ++i) {
      StoreLevels<kBits>(values[i], out.scales[first + i], out.zeros[first + i],
                         out.values + (first + i) * kQuantizerGroup * kBits / 8);
    }
  }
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
    const size_t groups = format().NumGroups(cols());
    const auto quantize = format().bits == 4 ? QuantizeGroups<4> : QuantizeGroups<8>;
    for (int row = begin; row < end; row += piece_rows) {
      const int count = std::min(piece_rows, end - row);
      const size_t done = row - begin;
      plain_->ReadRows(row, row + count, {.values = piece.data()});
      quantize(plain_->format().type, piece.data(), count * groups,
               {out.values + done * format().RowBytes(cols()), out.scales + done * groups,
                out.zeros + done * groups});
    }
    const auto is_finite = [](float scale) { return std::isfinite(scale); };
    if (!std::all_of(out.scales, out.scales + (end - begin) * groups, is_finite)) {
      throw Error(ErrorKind::kBadModel,
                  "cannot quantize " + layer_ + ": a weight is not finite, or too large");
    }
  }

 private:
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

Quantization ImpliedQuantization(const JsonNode& config, Quantization asked) {
  const JsonNode version = config["nibble"]["format_version"];
  // A model that another tool has expanded and saved again keeps our key, but not the settings.
  if (!version.present() || !config["quantization_config"].present()) return asked;
  const int64_t number = version.Integer(1, std::numeric_limits<int>::max());
  if (number > kQuantizedFormatVersion) {
    version.Refuse("is " + std::to_string(number) + ", but this release reads only up to " +
                   std::to_string(kQuantizedFormatVersion) + "; use a newer nibble");
  }
  return asked == Quantization::kNone ? Quantization::kInt8 : asked;
}

}  // namespace nibble
