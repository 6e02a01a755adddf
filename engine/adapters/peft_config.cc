#include "engine/adapters/peft_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "engine/base/ordered_json.h"

namespace nibble {
namespace {

constexpr int kPeftDefault = 8;  // Of both `r` and `lora_alpha`.

constexpr std::pair<std::string_view, const char*> kRefusedPeftSettings[] = {
    {"use_dora", "DoRA"},
    {"lora_bias", "biases"},
    {"modules_to_save", "whole modules"},
    {"trainable_token_indices", "trained embeddings"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"layer_replication", "repeated layers"},
    {"target_parameters", "parameters in place of modules"},
    {"arrow_config", "Arrow routing"},
    {"kasa_config", "KaSA"},
};

bool IsSwitchedOn(const nlohmann::ordered_json& value) {
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

void RefuseVariants(const JsonNode& json, const nlohmann::ordered_json& document) {
  if (json["peft_type"].StringOr("LORA") != "LORA") json["peft_type"].RefuseChoice("LORA");
  for (const auto& item : document.items()) {
    const std::string& key = item.key();
    if (!IsSwitchedOn(item.value())) continue;
    // PEFT switches its variants on like this, and will add more of them.
    const char* what = key.starts_with("use_") && key != "use_rslora" ? "this variant" : nullptr;
    for (const auto& [setting, meaning] : kRefusedPeftSettings) {
      if (key == setting) what = meaning;
    }
    if (what) {
      json[key].Refuse(std::string("is set, and adapters with ") + what + " are not served");
    }
  }
  // The other ways to start, such as PiSSA, take the adapter's first value out of the base weights.
  const JsonNode start = json["init_lora_weights"];
  const std::set<std::string> plain = {"gaussian", "eva", "orthogonal", "mica", "nora"};
  if (start.is_string() && !plain.contains(start.String())) {
    start.Refuse("is \"" + start.String() +
                 "\", which changes the base model's weights; convert the adapter to plain LoRA");
  }
}

std::vector<std::string> KeysInFileOrder(const nlohmann::ordered_json& document, const char* name) {
  std::vector<std::string> keys;
  const auto found = document.find(name);
  if (found == document.end() || !found->is_object()) return keys;
  for (const auto& item : found->items()) keys.push_back(item.key());
  return keys;
}

std::set<int> ReadChosenLayers(const JsonNode& setting) {
  std::set<int> layers;
  for (const JsonNode& layer : setting.is_number() ? std::vector{setting} : setting.Items()) {
    layers.insert(layer.Integer(0, std::numeric_limits<int>::max()));
  }
  return layers;
}

}  // namespace

ModulePattern::ModulePattern(const std::string& regex, JsonNode place) : place_(std::move(place)) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* const code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(),
                    PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr);
  if (code == nullptr) place_.Refuse("is not a valid regular expression");
  code_.reset(code, pcre2_code_free);
}

bool ModulePattern::Matches(const std::string& module) const {
  constexpr uint32_t kMaxSteps = 1'000'000;  // Names are short: real patterns take thousands.
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(context.get(), kMaxSteps);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                 module.size(), 0, 0, data.get(), context.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) place_.Refuse("takes too long to match");
  return result >= 0;
}

PeftConfig::Choice::Choice(const JsonNode& setting) {
  if (setting.is_string()) {
    pattern.emplace(setting.String(), setting);
    return;
  }
  for (const JsonNode& name : setting.Items()) names.insert(name.String());
}

bool PeftConfig::Choice::Has(const std::string& module) const {
  if (pattern) return pattern->Matches(module);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return module == name || module.ends_with("." + name);
  });
}

PeftConfig::PeftConfig(const std::filesystem::path& file)
    : PeftConfig(ReadTextFile(file), file.string()) {}

PeftConfig::PeftConfig(const std::string& text, const std::string& origin)
    : json_(JsonNode::Parse(text, origin)),
      excluded_(json_["exclude_modules"]),
      layers_(ReadChosenLayers(json_["layers_to_transform"])) {
  // Read again, since the first of several patterns that match counts, and JsonNode sorts keys.
  nlohmann::ordered_json document;
  if (const auto fault = ParseOrderedJson(text, document)) json_.Refuse(fault->problem);
  if (!document.is_object()) json_.Refuse("must be an object");
  RefuseVariants(json_, document);
  const JsonNode targets = json_["target_modules"];
  const bool is_all = targets.is_string() && targets.String() == "all-linear";
  if (targets.present() && !is_all) targets_.emplace(targets);
  ranks_ = ReadOverrides(json_["rank_pattern"], KeysInFileOrder(document, "rank_pattern"));
  alphas_ = ReadOverrides(json_["alpha_pattern"], KeysInFileOrder(document, "alpha_pattern"));
}

// A key is a regular expression for the end of a name, from one of its dots on.
PeftConfig::Overrides PeftConfig::ReadOverrides(const JsonNode& setting,
                                                const std::vector<std::string>& keys) {
  if (setting.Keys().empty()) return {};  // Which refuses what is not an object.
  Overrides overrides;
  for (const std::string& key : keys) {
    overrides.emplace_back(ModulePattern(R"((?:.*\.)?(?:)" + key + ")", setting[key]),
                           setting[key]);
  }
  return overrides;
}

JsonNode PeftConfig::Setting(const char* key, const Overrides& overrides,
                             const std::string& module) const {
  for (const auto& [pattern, value] : overrides) {
    if (pattern.Matches(module)) return value;
  }
  return json_[key];
}

bool PeftConfig::Targets(const std::string& module, int layer) const {
  if (excluded_.Has(module) || (targets_ && !targets_->Has(module))) return false;
  // A module that is named in full is in whatever its layer.
  return layers_.empty() || layers_.contains(layer) ||
         (targets_ && targets_->names.contains(module));
}

int PeftConfig::Rank(const std::string& module) const {
  const JsonNode rank = Setting("r", ranks_, module);
  return rank.missing() ? kPeftDefault : rank.Integer(1, std::numeric_limits<int>::max());
}

float PeftConfig::Scale(const std::string& module) const {
  const JsonNode alpha = Setting("lora_alpha", alphas_, module);
  const double rank = Rank(module);
  const double scale = (alpha.missing() ? kPeftDefault : alpha.Number()) /
                       (json_["use_rslora"].BoolOr(false) ? std::sqrt(rank) : rank);
  if (std::abs(scale) > std::numeric_limits<float>::max()) alpha.Refuse("is too large");
  return static_cast<float>(scale);
}

}  // namespace nibble
