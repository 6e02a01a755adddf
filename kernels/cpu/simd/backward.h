// The gradients of the kernels that pass over a row, and attention's softmax in both directions.
#pragma once

#include "kernels/cpu/simd/rowwise.h"

namespace nibble::cpu {
namespace {

NIBBLE_INLINE F32 TakeSome(float* from, int lanes) {
  const F32 values = LoadSome(from, lanes);
  StoreSome(F32{}, lanes, from);
  return values;
}

NIBBLE_INLINE void AddSome(F32 values, int lanes, float* to) {
  StoreSome(LoadSome(to, lanes) + values, lanes, to);
}

// With r the inverse root and g = gain * out_gradient, it is r * (g - x * r^2 * mean(g * x)).
inline void RmsNormBackward(const float* in, const float* gain, float epsilon, int count,
                            float* out_gradient, float* in_gradient) {
  const float factor = InverseRms(in, epsilon, count);
  F32 products = {};
  ForEachVector(count, [&](int i, int lanes) {
    const F32 gained = LoadSome(gain + i, lanes) * LoadSome(out_gradient + i, lanes);
    products = MulAdd(gained, LoadSome(in + i, lanes), products);
  });
  const float along = SumOfLanes(products) * factor / count * factor;
  ForEachVector(count, [&](int i, int lanes) {
    const F32 gained = LoadSome(gain + i, lanes) * TakeSome(out_gradient + i, lanes);
    AddSome((gained - LoadSome(in + i, lanes) * along) * factor, lanes, in_gradient + i);
  });
}

inline void GatedActivationBackward(Activation activation, const float* gate, const float* up,
                                    int count, float* out_gradient, float* gate_gradient,
                                    float* up_gradient) {
  const GateCurve curve(activation);
  ForEachVector(count, [&](int i, int lanes) {
    const F32 x = LoadSome(gate + i, lanes);
    const F32 odds = curve.Odds(x);
    const F32 sigmoid = 1 / (1 + odds);
    const F32 passed = TakeSome(out_gradient + i, lanes) * sigmoid;
    // odds * sigmoid is 1 - sigmoid, without the cancellation.
    const F32 slope = MulAdd(odds * sigmoid * x, curve.Slope(x), Splat(1));
    AddSome(passed * slope * LoadSome(up + i, lanes), lanes, gate_gradient + i);
    AddSome(passed * x, lanes, up_gradient + i);
  });
}

inline void SoftmaxColumns(const KeysSeen& seen, float scale, int num_keys, float* products) {
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    const auto begins = reinterpret_cast<I32>(Load(seen.begins + lane));
    const auto ends = reinterpret_cast<I32>(Load(seen.ends + lane));
    const auto at = [=](int key) { return products + key * kPanelRows + lane; };
    F32 largest = Splat(-kInfinity);
    for (int key = 0; key < num_keys; ++key) {
      const F32 scores = Load(at(key)) * (scale * kLog2E);
      const I32 is_seen = (begins <= key) & (ends > key);
      const F32 masked = is_seen ? scores : Splat(-kInfinity);
      largest = Max(masked, largest);
      Store(masked, at(key));
    }
    F32 sums = {};
    for (int key = 0; key < num_keys; ++key) {
      const F32 weights = Exp2(Load(at(key)) - largest);
      sums += weights;
      Store(weights, at(key));
    }
    const F32 inverses = 1 / sums;
    for (int key = 0; key < num_keys; ++key) Store(Load(at(key)) * inverses, at(key));
  }
}

inline void SoftmaxColumnsBackward(const float* weights, float scale, int num_keys,
                                   float* gradients) {
  const int end = num_keys * kPanelRows;
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    F32 means = {};
    for (int i = lane; i < end; i += kPanelRows) {
      means = MulAdd(Load(weights + i), Load(gradients + i), means);
    }
    for (int i = lane; i < end; i += kPanelRows) {
      Store((Load(gradients + i) - means) * scale * Load(weights + i), gradients + i);
    }
  }
}

}  // namespace
}  // namespace nibble::cpu
