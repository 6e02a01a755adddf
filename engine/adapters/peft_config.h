// What an adapter_config.json says about each module, with the meaning that PEFT gives it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/json_node.h"

struct pcre2_real_code_8;

namespace nibble {

// A regular expression from the configuration, which must match a module's whole name.
class ModulePattern {
 public:
  ModulePattern(const std::string& regex, JsonNode place);

  bool Matches(const std::string& module) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
  JsonNode place_;
};

// Modules have transformers' names: "model.layers.0.mlp.up_proj". Failures throw Error(kBadModel)
// and name the setting.
class PeftConfig {
 public:
  // Refuses every variant of LoRA that computes something other than scale * B * A.
  explicit PeftConfig(const std::filesystem::path& file);

  bool Targets(const std::string& module, int layer) const;
  int Rank(const std::string& module) const;
  float Scale(const std::string& module) const;

 private:
  // A setting that is one regular expression, or a list of the ends of names.
  struct Choice {
    explicit Choice(const JsonNode& setting);
    bool Has(const std::string& module) const;

    std::optional<ModulePattern> pattern;
    std::set<std::string> names;
  };
  using Overrides = std::vector<std::pair<ModulePattern, JsonNode>>;

  PeftConfig(const std::string& text, const std::string& origin);
  static Overrides ReadOverrides(const JsonNode& setting, const std::vector<std::string>& keys);
  JsonNode Setting(const char* key, const Overrides& overrides, const std::string& module) const;

  JsonNode json_;
  std::optional<Choice> targets_;  // Unset is every linear layer.
  Choice excluded_;
  std::set<int> layers_;  // Empty is every layer.
  Overrides ranks_;
  Overrides alphas_;
};

}  // namespace nibble
