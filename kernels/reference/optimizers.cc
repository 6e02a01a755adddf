#include "kernels/reference/optimizers.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/dtype.h"

namespace nibble::reference {
namespace {

DType WideType(ParameterType type) {
  if (type == ParameterType::kF32) return DType::kF32;
  return type == ParameterType::kF16 ? DType::kF16 : DType::kBF16;
}

float DecodeByte(ParameterType type, uint8_t byte) {
  if (type == ParameterType::kInt8) return static_cast<int8_t>(byte);
  if (type == ParameterType::kE5M2) return F16ToFloat(byte << 8);
  if ((byte & 0x7F) == 0x7F) return NAN;
  const int exponent = byte >> 3 & 15;
  const int significand = (exponent > 0 ? 8 : 0) + (byte & 7);
  return std::ldexp(byte >= 0x80 ? -1.F : 1.F, std::max(exponent, 1) - 10) * significand;
}

uint8_t EncodeByte(ParameterType type, float value) {
  if (type == ParameterType::kInt8) return static_cast<int8_t>(std::clamp(value, -127.F, 127.F));
  // Magnitudes ascend with their codes, so the nearest is found by bisection.
  const float magnitude = std::abs(value);
  int below = 0;
  int above = type == ParameterType::kE4M3 ? 0x7E : 0x7B;
  while (above - below > 1) {
    const int middle = (below + above) / 2;
    (DecodeByte(type, middle) <= magnitude ? below : above) = middle;
  }
  const float halfway = (DecodeByte(type, below) + DecodeByte(type, above)) / 2;
  const bool goes_down = magnitude < halfway || (magnitude == halfway && below % 2 == 0);
  return (goes_down ? below : above) | (std::signbit(value) ? 0x80 : 0);
}

double FiniteOrZero(float value) { return std::isfinite(value) ? value : 0; }

double SignOf(double value) { return (value > 0) - (value < 0); }

// Each group's mean of measure(gradient). A sum that no float holds counts as infinite.
template <typename Measure>
std::vector<double> GroupMeans(std::span<const float> gradients, size_t width, Measure measure) {
  std::vector<double> means;
  for (size_t begin = 0; begin < gradients.size(); begin += width) {
    const size_t count = std::min(width, gradients.size() - begin);
    double sum = 0;
    for (const float g : gradients.subspan(begin, count)) sum += measure(FiniteOrZero(g));
    means.push_back(sum > FLT_MAX ? INFINITY : sum / count);
  }
  return means;
}

}  // namespace

std::vector<float> DecodeParameters(ParameterType type, std::span<const uint8_t> bytes) {
  const int size = FormatOf(type).bytes;
  std::vector<float> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = size == 1 ? DecodeByte(type, bytes[i]) : LoadAs(WideType(type), bytes.data(), i);
  }
  return values;
}

std::vector<uint8_t> EncodeParameters(ParameterType type, std::span<const float> values) {
  const int size = FormatOf(type).bytes;
  std::vector<uint8_t> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    if (size == 1) {
      bytes[i] = EncodeByte(type, values[i]);
    } else {
      StoreAs(WideType(type), bytes.data(), i, values[i]);
    }
  }
  return bytes;
}

std::vector<float> Qpola(const OptimizerStep& step, ParameterType type,
                         std::span<const float> gradients, std::span<const float> values) {
  const QpolaFormat format = FormatOf(type);
  const std::vector<double> small_signs = GroupMeans(gradients, kQpolaSmallGroup, SignOf);
  const std::vector<double> large_signs = GroupMeans(gradients, kQpolaLargeGroup, SignOf);
  const std::vector<double> magnitudes =
      GroupMeans(gradients, kQpolaSmallGroup, [](double g) { return std::abs(g); });
  std::vector<float> result(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const double g = FiniteOrZero(gradients[i]);
    const double p = FiniteOrZero(values[i]);
    const double agreement = small_signs[i / kQpolaSmallGroup] + large_signs[i / kQpolaLargeGroup];
    const double conflict = 1 - SignOf(g) * agreement / 2;
    const double relative = g / (magnitudes[i / kQpolaSmallGroup] + step.epsilon);
    const double move =
        std::tanh(relative / format.saturation) * format.saturation * step.learning_rate;
    const double moved = p - (1 - kQpolaDamping * conflict) * move;
    const float kept = std::abs(moved) <= FLT_MAX ? moved : p;
    const double uniform = (i * kQpolaMultiplier + kQpolaIncrement) % (1 << 24) * 0x1p-24;
    result[i] = std::clamp(kept, -format.largest, format.largest) +
                format.dither * (1 + kQpolaDitherGain * conflict) * (uniform - 0.5);
  }
  return result;
}

AdamWState AdamW(const OptimizerStep& step, std::span<const float> gradients, AdamWState state) {
  const double beta1 = step.beta1;
  const double beta2 = step.beta2;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const double g = double{gradients[i]} * step.gradient_scale;
    const double m = beta1 * state.first_moments[i] + (1 - beta1) * g;
    const double v = beta2 * state.second_moments[i] + (1 - beta2) * g * g;
    const double mean = m / (1 - std::pow(beta1, step.number));
    const double rms = std::sqrt(v / (1 - std::pow(beta2, step.number)));
    const double p = state.values[i];
    state.values[i] =
        p - step.learning_rate * (step.weight_decay * p + mean / (rms + step.epsilon));
    state.first_moments[i] = m;
    state.second_moments[i] = v;
  }
  return state;
}

}  // namespace nibble::reference
