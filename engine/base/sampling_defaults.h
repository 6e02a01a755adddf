// How a model's publisher recommends sampling from it.
#pragma once

#include <optional>

namespace nibble {

// What the model's files leave out is empty.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> top_k;  // 0 keeps all.
};

}  // namespace nibble
