// What the kernels of training share on every device.
#pragma once

#include <cmath>
#include <cstdint>

namespace nibble {

// The label of a row that the loss leaves out.
constexpr int32_t kIgnoredLabel = -1;

enum class Optimizer { kAdamW, kQpola };

// One step of either optimizer. QPOLA reads the first two fields alone.
struct OptimizerStep {
  float learning_rate = 0;
  float epsilon = 1e-8F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float weight_decay = 0;
  float gradient_scale = 1;  // Multiplies every gradient first, as clipping does.
  int number = 1;            // From 1.
};

// AdamW is PyTorch's, with what does not depend on the element worked out once:
//
//   g = gradient_scale * gradient
//   m = beta1 * m + (1 - beta1) * g
//   v = beta2 * v + (1 - beta2) * g^2
//   p = decay * p - rate * m / (sqrt(v) * root_correction + epsilon)
struct AdamWFactors {
  float gradient_scale;
  float beta1;
  float beta2;
  float decay;
  float rate;
  float root_correction;
  float epsilon;
};

inline AdamWFactors FactorsOf(const OptimizerStep& step) {
  const double first_bias = 1 - std::pow(double{step.beta1}, step.number);
  const double second_bias = 1 - std::pow(double{step.beta2}, step.number);
  return {.gradient_scale = step.gradient_scale,
          .beta1 = step.beta1,
          .beta2 = step.beta2,
          .decay = 1 - step.learning_rate * step.weight_decay,
          .rate = static_cast<float>(step.learning_rate / first_bias),
          .root_correction = static_cast<float>(1 / std::sqrt(second_bias)),
          .epsilon = step.epsilon};
}

// QPOLA keeps no state. It sizes each step by the gradient's share of its neighbours' magnitudes,
// and damps it where their signs disagree. For element i of a tensor, with values p and gradients g
// of one type, each read as 0 where it is not finite:
//
//   s        = sign(g)
//   conflict = 1 - s * (small group's mean of s + large group's mean of s) / 2
//   move     = learning_rate * saturation * tanh(g / (small group's mean of |g| + epsilon)
//                                                  / saturation)
//   x        = p - (1 - kQpolaDamping * conflict) * move, or p where that is not finite
//   p        = clamp(x, -largest, largest) + dither * (1 + kQpolaDitherGain * conflict) * (u - 0.5)
//   u        = (i * kQpolaMultiplier + kQpolaIncrement) mod 2^24 / 2^24
//
// Groups start anew with each tensor, and a short last group averages what it has. Floats are
// stored by rounding to nearest even, the 8-bit ones saturating; int8 is truncated toward zero.
//
// Since u depends on i alone, the dither pushes an element the same way at every step. Weights of
// 8 bits therefore drift even without a gradient.
constexpr int kQpolaSmallGroup = 32;
constexpr int kQpolaLargeGroup = 256;
constexpr float kQpolaDamping = 0.495F;
constexpr float kQpolaDitherGain = 0.2F;
constexpr uint32_t kQpolaMultiplier = 1664525;
constexpr uint32_t kQpolaIncrement = 7271263;

enum class ParameterType { kF32, kF16, kBF16, kInt8, kE4M3, kE5M2 };

struct QpolaFormat {
  int bytes;
  float saturation;
  float largest;
  float dither;
};

// By ParameterType.
constexpr QpolaFormat kQpolaFormats[] = {
    {4, 16, 0x1.FFFFFEp127F, 0}, {2, 8, 65504, 0},     {2, 8, 65504, 0},
    {1, 2, 127, 0x1p-2F},        {1, 4, 448, 0x1p-6F}, {1, 4, 57344, 0x1p-4F}};

constexpr QpolaFormat FormatOf(ParameterType type) { return kQpolaFormats[static_cast<int>(type)]; }

}  // namespace nibble
