#include "engine/model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace nibble {
namespace {

bool IsNestedByLayerType(const JsonNode& settings) {
  return !settings["full_attention"].missing() || !settings["sliding_attention"].missing();
}

struct RotarySource {
  JsonNode settings;  // The kind of scaling and its options. Need not be present.
  double base;
};

RotarySource FindSharedRotary(const JsonNode& config, const Family& family, bool slides) {
  JsonNode settings = config["rope_scaling"];
  if (settings.Keys().empty()) settings = config["rope_parameters"];
  if (IsNestedByLayerType(settings)) {
    settings = settings[slides ? "sliding_attention" : "full_attention"];
    if (!settings.present()) settings.Refuse("is missing");
  }
  return {settings,
          settings["rope_theta"].Or(config["rope_theta"]).PositiveOr(family.default_rotary_base)};
}

// In the form of transformers 4, `rope_theta` and `rope_scaling` are for the global layers alone.
RotarySource FindLocalOrGlobalRotary(const JsonNode& config, const Family& family, bool slides) {
  const JsonNode nested = config["rope_parameters"];
  if (!nested.Keys().empty() && !IsNestedByLayerType(nested)) {
    nested.Refuse("must hold settings for full_attention and sliding_attention");
  }
  if (slides) {
    const JsonNode local = nested["sliding_attention"];
    const JsonNode base = local["rope_theta"].Or(config["rope_local_base_freq"]);
    return {local, base.PositiveOr(family.default_local_rotary_base)};
  }
  const JsonNode scaling = config["rope_scaling"];
  if (IsNestedByLayerType(scaling)) scaling.Refuse("is nested, which only rope_parameters may be");
  const JsonNode global = nested["full_attention"];
  const JsonNode base = scaling["rope_theta"].Or(global["rope_theta"]).Or(config["rope_theta"]);
  return {scaling.Keys().empty() ? global : scaling, base.PositiveOr(family.default_rotary_base)};
}

int ReadTurnedCols(const JsonNode& share, const Family& family, int head_dim) {
  if (share.PositiveOr(1) == 1) return head_dim;
  if (!family.reads_partial_rotary) {
    share.Refuse("must be 1: a " + std::string(family.name) + " model turns whole heads");
  }
  if (share.Positive() > 1) share.Refuse("must be at most 1");
  const auto cols = static_cast<int>(head_dim * share.Positive());
  if (cols == 0 || cols % 2 != 0) {
    share.Refuse("turns " + std::to_string(cols) + " columns, which must be even and positive");
  }
  return cols;
}

double ReadOriginalContext(const JsonNode& config, const JsonNode& settings, int fallback) {
  const std::string key = "original_max_position_embeddings";
  const JsonNode original = config[key].Or(settings[key]);
  const double context = original.PositiveOr(fallback);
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
  if (std::ssize(rotary.pair_factors) != rotary.turned_cols / 2) {
    factors.Refuse("must have " + std::to_string(rotary.turned_cols / 2) + " entries");
  }
  rotary.factor = settings["factor"].PositiveOr(sizes.max_positions / rotary.original_context);
  const double growth = std::log(std::max(rotary.factor, 1.0)) / std::log(rotary.original_context);
  rotary.attention_factor = settings["attention_factor"].PositiveOr(std::sqrt(1 + growth));
}

double Llama3UnscaledShare(const RotaryConfig& rotary, double frequency) {
  const double turns = rotary.original_context * frequency / (2 * std::numbers::pi);
  return std::clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0.0, 1.0);
}

double YarnUnscaledShare(const RotaryConfig& rotary, int pair) {
  const auto pair_that_makes = [&](double turns) {
    const double slowdown = rotary.original_context / (2 * std::numbers::pi * turns);
    return 0.5 * rotary.turned_cols * std::log(slowdown) / std::log(rotary.base);
  };
  double first = pair_that_makes(rotary.high_turns);
  double last = pair_that_makes(rotary.low_turns);
  if (rotary.blend_whole_pairs) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  // These bounds, and the width of an empty blend, are those of transformers.
  first = std::max(first, 0.0);
  last = std::min(last, rotary.turned_cols - 1.0);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double ScaledFrequency(const RotaryConfig& rotary, int pair) {
  const double frequency = std::pow(rotary.base, -2.0 * pair / rotary.turned_cols);
  const double slowed = frequency / rotary.factor;
  switch (rotary.scaling) {
    case RotaryConfig::Scaling::kLlama3:
      return std::lerp(slowed, frequency, Llama3UnscaledShare(rotary, frequency));
    case RotaryConfig::Scaling::kYarn:
      return std::lerp(slowed, frequency, YarnUnscaledShare(rotary, pair));
    case RotaryConfig::Scaling::kLongRope:
      return frequency / rotary.pair_factors[pair];
    default:
      return slowed;
  }
}

}  // namespace

RotaryConfig ReadRotaryConfig(const JsonNode& config, const Family& family, bool slides,
                              const RotarySizes& sizes) {
  const auto [settings, base] = family.default_local_rotary_base > 0
                                    ? FindLocalOrGlobalRotary(config, family, slides)
                                    : FindSharedRotary(config, family, slides);
  const JsonNode share = settings["partial_rotary_factor"].Or(config["partial_rotary_factor"]);
  RotaryConfig rotary{.turned_cols = ReadTurnedCols(share, family, sizes.head_dim), .base = base};
  const JsonNode type = settings["rope_type"].Or(settings["type"]);
  const std::string name = type.StringOr("default");
  if (name == "default") return rotary;
  if (name == "linear") {
    rotary.scaling = RotaryConfig::Scaling::kLinear;
    rotary.factor = settings["factor"].Positive();
    return rotary;
  }
  rotary.original_context = ReadOriginalContext(
      config, settings,
      family.default_original_context > 0 ? family.default_original_context : sizes.max_positions);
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

std::vector<float> RotaryFrequencies(const RotaryConfig& rotary) {
  std::vector<float> frequencies(rotary.turned_cols / 2);
  for (int i = 0; i < rotary.turned_cols / 2; ++i) frequencies[i] = ScaledFrequency(rotary, i);
  return frequencies;
}

}  // namespace nibble
