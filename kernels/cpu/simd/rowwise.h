// Kernels that pass once or twice over a row of floats.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace nibble::cpu {
namespace {

inline float InverseRms(const float* in, float epsilon, int count) {
  F32 squares = {};
  ForEachVector(count, [&](int i, int lanes) {
    const F32 x = LoadSome(in + i, lanes);
    squares = MulAdd(x, x, squares);
  });
  return 1 / __builtin_sqrtf(SumOfLanes(squares) / count + epsilon);
}

inline void RmsNorm(const float* in, const float* gain, float epsilon, int count, float* out) {
  const float factor = InverseRms(in, epsilon, count);
  ForEachVector(count, [&](int i, int lanes) {
    StoreSome(LoadSome(in + i, lanes) * factor * LoadSome(gain + i, lanes), lanes, out + i);
  });
}

// Both activations are x * sigmoid(y): SiLU with y = x, and GELU, since (1 + tanh(z)) / 2 is
// sigmoid(2z), with y = 2 * sqrt(2 / pi) * (x + 0.044715 * x^3).
struct GateCurve {
  explicit GateCurve(Activation activation)
      : linear(-kLog2E * (activation == Activation::kSilu ? 1 : 1.595769122F)),
        cubic(activation == Activation::kSilu ? 0 : linear * 0.044715F) {}

  // exp(-y)
  NIBBLE_INLINE F32 Odds(F32 x) const {
    return Exp2(Min(Splat(100), x * MulAdd(x * cubic, x, Splat(linear))));
  }

  // dy / dx
  NIBBLE_INLINE F32 Slope(F32 x) const {
    return MulAdd(x * (3 * cubic), x, Splat(linear)) * (-1 / kLog2E);
  }

  float linear;
  float cubic;
};

inline void GatedActivation(Activation activation, const float* gate, const float* up, int count,
                            float* out) {
  const GateCurve curve(activation);
  ForEachVector(count, [&](int i, int lanes) {
    const F32 x = LoadSome(gate + i, lanes);
    StoreSome(x / (1 + curve.Odds(x)) * LoadSome(up + i, lanes), lanes, out + i);
  });
}

inline void Add(const float* a, const float* b, int count, float* out) {
  ForEachVector(count, [&](int i, int lanes) {
    StoreSome(LoadSome(a + i, lanes) + LoadSome(b + i, lanes), lanes, out + i);
  });
}

inline void Scale(const float* in, float factor, int count, float* out) {
  ForEachVector(count, [&](int i, int lanes) {
    StoreSome(LoadSome(in + i, lanes) * factor, lanes, out + i);
  });
}

inline void Rotate(const float* turns, int head_dim, float* head) {
  const int half = head_dim / 2;
  ForEachVector(half, [&](int i, int lanes) {
    const F32 cosines = LoadSome(turns + i, lanes);
    const F32 sines = LoadSome(turns + half + i, lanes);
    const F32 x = LoadSome(head + i, lanes);
    const F32 y = LoadSome(head + half + i, lanes);
    StoreSome(x * cosines - y * sines, lanes, head + i);
    StoreSome(y * cosines + x * sines, lanes, head + half + i);
  });
}

inline float Largest(const float* values, int count) {
  F32 maxima = Splat(-kInfinity);
  I32 is_number = ~I32{};
  ForEachVector(count, [&](int i, int lanes) {
    const F32 x = LoadSome(values + i, lanes, -kInfinity);
    maxima = Max(x, maxima);
    is_number &= x <= kInfinity;
  });
  return Any(~is_number) ? __builtin_nanf("") : MaxOfLanes(maxima);
}

inline int FindAtLeast(const float* values, int begin, int end, float threshold) {
  while (begin + kLanes <= end && !Any(Load(values + begin) >= threshold)) begin += kLanes;
  while (begin < end && !(values[begin] >= threshold)) ++begin;
  return begin;
}

inline float Weigh(const LogitWeighting& weighting, const float* logits, int count,
                   float* weights) {
  const LogitWeighting w = weighting;
  F32 sums = {};
  ForEachVector(count, [&](int i, int lanes) {
    const F32 x = LoadSome(logits + i, lanes, -kInfinity);
    const F32 weight = Exp2((x - w.largest) * w.scale);
    const I32 passes = (x >= w.min_logit) & (weight >= w.min_weight);
    const F32 kept = passes ? weight : F32{};
    StoreSome(kept, lanes, weights + i);
    sums += kept;
  });
  return SumOfLanes(sums);
}

}  // namespace
}  // namespace nibble::cpu
