// Rotary position embeddings: their settings in config.json, and the frequencies that follow.
#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/json_node.h"

namespace nibble {

struct RotaryConfig {
  enum class Scaling {
    kNone,
    kLinear,  // Every frequency is divided by `factor`.
    kLlama3,  // Only the slow ones are.
  };

  double base = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  // For kLlama3: a pair that made fewer than `low_turns` turns in `original_context` positions is
  // slowed in full, one that made more than `high_turns` not at all, and the rest in proportion.
  double original_context = 0;
  double low_turns = 0;
  double high_turns = 0;

  bool operator==(const RotaryConfig&) const = default;
};

// The settings for layers of `layer_type`, in the form of transformers 4 or 5.
RotaryConfig ReadRotaryConfig(const JsonNode& config, const std::string& layer_type);

// head_dim / 2 frequencies, in radians a position.
std::vector<float> RotaryFrequencies(const RotaryConfig& rotary, int head_dim);

}  // namespace nibble
