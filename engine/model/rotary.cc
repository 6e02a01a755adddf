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

double ReadOriginalContext(const JsonNode& config, const JsonNode& settings, int max_positions) {
  const std::string key = "original_max_position_embeddings";
  const JsonNode original = config[key].Or(settings[key]);
  const double context = original.PositiveOr(max_positions);
  if (context < 2) original.Refuse("must be at least 2");
  return context;
}

void ReadLlama3Scaling(const JsonNode& settings, RotaryConfig& rotary) {
  rotary.scaling = RotaryConfig::Scaling::kLlama3;
  rotary.factor = settings["factor"].Positive();
  rotary.low_turns = settings["low_freq_factor"].Positive();
  rotary.high_turns = settings["high_freq_factor"].Positive();
  if (rotary.high_turns <= rotary.low_turns) {
    settings["high_freq_factor"].Refuse("must be greater than low_freq_factor");
  }
}

double YarnAttentionFactor(const JsonNode& settings, double factor) {
  const double growth = 0.1 * std::log(std::max(factor, 1.0));
  if (!settings["mscale"].present() || !settings["mscale_all_dim"].present()) return 1 + growth;
  return (1 + growth * settings["mscale"].Positive()) /
         (1 + growth * settings["mscale_all_dim"].Positive());
}

void ReadYarnScaling(const JsonNode& settings, const RotarySizes& sizes, RotaryConfig& rotary) {
  rotary.scaling = RotaryConfig::Scaling::kYarn;
  rotary.factor = settings["factor"].PositiveOr(sizes.max_positions / rotary.original_context);
  rotary.low_turns = settings["beta_slow"].PositiveOr(1);
  rotary.high_turns = settings["beta_fast"].PositiveOr(32);
  if (rotary.high_turns < rotary.low_turns) {
    settings["beta_fast"].Refuse("must not be less than beta_slow");
  }
  if (rotary.base <= 1) settings.Refuse("is YaRN, which needs a rope_theta above 1");
  rotary.blend_whole_pairs = settings["truncate"].BoolOr(true);
  rotary.attention_factor =
      settings["attention_factor"].PositiveOr(YarnAttentionFactor(settings, rotary.factor));
}

void ReadLongRopeScaling(const JsonNode& settings, const RotarySizes& sizes, RotaryConfig& rotary) {
  rotary.scaling = RotaryConfig::Scaling::kLongRope;
  // One choice for all requests: cached keys cannot be turned anew when a sequence grows long.
  const JsonNode factors =
      settings[sizes.served_context > rotary.original_context ? "long_factor" : "short_factor"];
  for (const JsonNode& factor : factors.Items()) rotary.pair_factors.push_back(factor.Positive());
  if (std::ssize(rotary.pair_factors) != sizes.head_dim / 2) {
    factors.Refuse("must have " + std::to_string(sizes.head_dim / 2) + " entries");
  }
  rotary.factor = settings["factor"].PositiveOr(sizes.max_positions / rotary.original_context);
  const double growth = std::log(std::max(rotary.factor, 1.0)) / std::log(rotary.original_context);
  rotary.attention_factor = settings["attention_factor"].PositiveOr(std::sqrt(1 + growth));
}

double Llama3UnscaledShare(const RotaryConfig& rotary, double frequency) {
  const double turns = rotary.original_context * frequency / (2 * std::numbers::pi);
  return std::clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0.0, 1.0);
}

double YarnUnscaledShare(const RotaryConfig& rotary, int pair, int head_dim) {
  const auto pair_that_makes = [&](double turns) {
    const double slowdown = rotary.original_context / (2 * std::numbers::pi * turns);
    return 0.5 * head_dim * std::log(slowdown) / std::log(rotary.base);
  };
  double first = pair_that_makes(rotary.high_turns);
  double last = pair_that_makes(rotary.low_turns);
  if (rotary.blend_whole_pairs) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  // These bounds, and the width of an empty blend, are those of transformers.
  first = std::max(first, 0.0);
  last = std::min(last, head_dim - 1.0);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double ScaledFrequency(const RotaryConfig& rotary, int pair, int head_dim) {
  const double frequency = std::pow(rotary.base, -2.0 * pair / head_dim);
  const double slowed = frequency / rotary.factor;
  switch (rotary.scaling) {
    case RotaryConfig::Scaling::kLlama3:
      return std::lerp(slowed, frequency, Llama3UnscaledShare(rotary, frequency));
    case RotaryConfig::Scaling::kYarn:
      return std::lerp(slowed, frequency, YarnUnscaledShare(rotary, pair, head_dim));
    case RotaryConfig::Scaling::kLongRope:
      return frequency / rotary.pair_factors[pair];
    default:
      return slowed;
  }
}

}  // namespace

RotaryConfig ReadRotaryConfig(const JsonNode& config, const std::string& layer_type,
                              const RotarySizes& sizes) {
  const JsonNode settings = FindRotarySettings(config, layer_type);
  const JsonNode share = settings["partial_rotary_factor"].Or(config["partial_rotary_factor"]);
  if (share.PositiveOr(1) != 1) share.Refuse("must be 1: turning part of a head is not supported");
  if (config["rope_interleaved"].BoolOr(false)) {
    config["rope_interleaved"].Refuse("is true, which is not supported");
  }

  RotaryConfig rotary;
  rotary.base = settings["rope_theta"].Or(config["rope_theta"]).PositiveOr(rotary.base);
  const JsonNode type = settings["rope_type"].Or(settings["type"]);
  const std::string name = type.StringOr("default");
  if (name == "default") return rotary;
  if (name == "linear") {
    rotary.scaling = RotaryConfig::Scaling::kLinear;
    rotary.factor = settings["factor"].Positive();
    return rotary;
  }
  rotary.original_context = ReadOriginalContext(config, settings, sizes.max_positions);
  // Early Phi-3 files call LongRoPE "su" or "yarn".
  if (name == "longrope" || name == "su" || (name == "yarn" && settings["long_factor"].present())) {
    ReadLongRopeScaling(settings, sizes, rotary);
  } else if (name == "yarn") {
    ReadYarnScaling(settings, sizes, rotary);
  } else if (name == "llama3") {
    ReadLlama3Scaling(settings, rotary);
  } else {
    type.RefuseChoice("default, linear, llama3, yarn, longrope");
  }
  return rotary;
}

std::vector<float> RotaryFrequencies(const RotaryConfig& rotary, int head_dim) {
  std::vector<float> frequencies(head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) frequencies[i] = ScaledFrequency(rotary, i, head_dim);
  return frequencies;
}

}  // namespace nibble
