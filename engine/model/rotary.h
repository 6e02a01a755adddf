// Rotary position embeddings: their settings in config.json, and the frequencies that follow.
#pragma once

#include <vector>

#include "engine/checkpoint/json_node.h"
#include "engine/model/family.h"

namespace nibble {

struct RotaryConfig {
  enum class Scaling {
    kNone,
    kLinear,    // Every frequency is divided by `factor`.
    kLlama3,    // Only the slow ones are.
    kYarn,      // Likewise, with another blend between the two.
    kLongRope,  // Each is divided by its own entry of `pair_factors`.
  };

  int turned_cols = 0;  // At the start of each head.
  double base = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  // For kLlama3 and kYarn: a pair that made fewer than `low_turns` turns in `original_context`
  // positions is slowed in full, one that made more than `high_turns` not at all, and the rest in
  // proportion: to their turns for kLlama3, to their index for kYarn.
  double original_context = 0;
  double low_turns = 0;
  double high_turns = 0;
  bool blend_whole_pairs = true;  // For kYarn: the blend's ends are rounded outward.
  std::vector<double> pair_factors;
  double attention_factor = 1;  // Multiplies the turned columns of both queries and keys.

  bool operator==(const RotaryConfig&) const = default;
};

struct RotarySizes {
  int head_dim = 0;
  int max_positions = 0;   // The configuration's max_position_embeddings.
  int served_context = 0;  // Past the original context, LongRoPE takes its long factors.
};

// The settings for the layers that slide or for the others, in the form of transformers 4 or 5.
RotaryConfig ReadRotaryConfig(const JsonNode& config, const Family& family, bool slides,
                              const RotarySizes& sizes);

// turned_cols / 2 frequencies, in radians a position.
std::vector<float> RotaryFrequencies(const RotaryConfig& rotary);

}  // namespace nibble
