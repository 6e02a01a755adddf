// The angles of rotary embedding, which a step computes once for all its layers.
#pragma once

#include <cmath>
#include <span>

namespace nibble::cpu {

// Fills the `turns` of KernelTable::rotate.
inline void ComputeTurns(std::span<const float> frequencies, float amplitude, int position,
                         float* turns) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    turns[i] = amplitude * std::cos(angle);
    turns[frequencies.size() + i] = amplitude * std::sin(angle);
  }
}

}  // namespace nibble::cpu
