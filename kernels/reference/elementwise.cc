#include "kernels/reference/elementwise.h"

#include <cmath>
#include <numbers>

namespace nibble::reference {

std::vector<float> RmsNorm(std::span<const float> in, std::span<const float> gain, float epsilon) {
  std::vector<float> out(in.size());
  for (size_t begin = 0; begin < in.size(); begin += gain.size()) {
    double squares = 0;
    for (const double x : in.subspan(begin, gain.size())) squares += x * x;
    const double rms = std::sqrt(squares / gain.size() + epsilon);
    for (size_t i = 0; i < gain.size(); ++i) out[begin + i] = in[begin + i] / rms * gain[i];
  }
  return out;
}

std::vector<float> Rotary(std::span<const float> in, int position,
                          std::span<const float> frequencies) {
  const size_t half = frequencies.size();
  std::vector<float> out(in.size());
  for (size_t head = 0; head < in.size(); head += 2 * half) {
    for (size_t i = 0; i < half; ++i) {
      const double angle = static_cast<float>(position) * frequencies[i];
      const double x = in[head + i];
      const double y = in[head + half + i];
      out[head + i] = x * std::cos(angle) - y * std::sin(angle);
      out[head + half + i] = y * std::cos(angle) + x * std::sin(angle);
    }
  }
  return out;
}

std::vector<float> GatedActivation(Activation activation, std::span<const float> gate,
                                   std::span<const float> up) {
  std::vector<float> out(gate.size());
  for (size_t i = 0; i < gate.size(); ++i) {
    const double x = gate[i];
    if (activation == Activation::kSilu) {
      out[i] = x / (1 + std::exp(-x)) * up[i];
    } else {
      const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
      out[i] = 0.5 * x * (1 + std::tanh(inner)) * up[i];
    }
  }
  return out;
}

}  // namespace nibble::reference
