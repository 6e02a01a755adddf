// How a model's publisher, or whoever serves it, recommends sampling from it.
#pragma once

#include <optional>

namespace nibble {

// What they leave out is empty.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> top_k;  // 0 keeps all.
};

}  // namespace nibble
