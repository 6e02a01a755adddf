#include "engine/model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace nibble {
namespace {

JsonNode FindRotarySettings(const JsonNode& config, const std::string& layer_type) {
  JsonNode settings = config["rope_scaling"];
  if (settings.Keys().empty()) settings = config["rope_parameters"];
  if (settings["full_attention"].missing() && settings["sliding_attention"].missing()) {
    return settings;
  }
  if (!settings[layer_type].present()) settings[layer_type].Refuse("is missing");
  return settings[layer_type];
}

void ReadLlama3Scaling(const JsonNode& config, const JsonNode& settings, RotaryConfig& rotary) {
  const std::string original = "original_max_position_embeddings";
  rotary.original_context =
      config[original].Or(settings[original]).Or(config["max_position_embeddings"]).Positive();
  rotary.low_turns = settings["low_freq_factor"].Positive();
  rotary.high_turns = settings["high_freq_factor"].Positive();
  if (rotary.high_turns <= rotary.low_turns) {
    settings["high_freq_factor"].Refuse("must be greater than low_freq_factor");
  }
}

// From 0, for a frequency that is slowed in full, to 1.
double UnscaledShare(const RotaryConfig& rotary, double frequency) {
  if (rotary.scaling != RotaryConfig::Scaling::kLlama3) return 0;
  const double turns = rotary.original_context * frequency / (2 * std::numbers::pi);
  return std::clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0.0, 1.0);
}

}  // namespace

RotaryConfig ReadRotaryConfig(const JsonNode& config, const std::string& layer_type) {
  const JsonNode settings = FindRotarySettings(config, layer_type);
  const JsonNode share = settings["partial_rotary_factor"].Or(config["partial_rotary_factor"]);
  if (share.PositiveOr(1) != 1) share.Refuse("must be 1: turning part of a head is not supported");
  if (config["rope_interleaved"].BoolOr(false)) {
    config["rope_interleaved"].Refuse("is true, which is not supported");
  }

  RotaryConfig rotary;
  rotary.base = settings["rope_theta"].Or(config["rope_theta"]).PositiveOr(rotary.base);
  const JsonNode type = settings["rope_type"].Or(settings["type"]);
  if (type.StringOr("default") == "default") return rotary;
  if (type.String() == "linear") {
    rotary.scaling = RotaryConfig::Scaling::kLinear;
  } else if (type.String() == "llama3") {
    rotary.scaling = RotaryConfig::Scaling::kLlama3;
    ReadLlama3Scaling(config, settings, rotary);
  } else {
    type.RefuseChoice("default, linear, llama3");
  }
  rotary.factor = settings["factor"].Positive();
  return rotary;
}

std::vector<float> RotaryFrequencies(const RotaryConfig& rotary, int head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) {
    const double frequency = std::pow(rotary.base, -2.0 * i / head_dim);
    frequencies[i] =
        std::lerp(frequency / rotary.factor, frequency, UnscaledShare(rotary, frequency));
  }
  return frequencies;
}

}  // namespace nibble
