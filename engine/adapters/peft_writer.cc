#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/adapters/module_names.h"
#include "engine/adapters/peft.h"
#include "engine/checkpoint/safetensors_writer.h"
#include "engine/checkpoint/staged_folder.h"

namespace nibble {
namespace {

// PEFT looks for the names that transformers uses in memory.
std::string ModuleNameOf(const LoraSite& site) {
  if (!site.name.starts_with(kPublishedLayers)) return site.name;
  return std::string(kMultimodalLayers) + site.name.substr(kPublishedLayers.size());
}

std::string PeftTensorName(const LoraSite& site, std::string_view suffix) {
  return std::string(kPeftPrefix).append(ModuleNameOf(site)).append(suffix);
}

// An integer where one gives the same scale, since some readers take nothing else.
nlohmann::json AlphaOf(const LoraPair& pair) {
  const double alpha = double{pair.scale} * pair.rank;
  const double whole = std::round(alpha);
  if (std::abs(whole) > 1e9 || static_cast<float>(whole / pair.rank) != pair.scale) return alpha;
  return static_cast<int>(whole);
}

// A short name such as "q_proj" stands for every layer's, and for a vision tower's too.
std::set<std::string> TargetModulesOf(const Adapter& adapter, std::span<const LoraSite> sites) {
  const auto short_name = [](const LoraSite& site) {
    return site.name.substr(site.name.rfind('.') + 1);
  };
  std::set<std::string> ambiguous;
  for (size_t i = 0; i < sites.size(); ++i) {
    if (adapter.pairs[i].rank == 0 || !sites[i].name.starts_with(kTextLayers)) {
      ambiguous.insert(short_name(sites[i]));
    }
  }
  std::set<std::string> targets;
  for (size_t i = 0; i < sites.size(); ++i) {
    if (adapter.pairs[i].rank == 0) continue;
    const std::string name = short_name(sites[i]);
    targets.insert(ambiguous.contains(name) ? ModuleNameOf(sites[i]) : name);
  }
  return targets;
}

nlohmann::json PeftConfigOf(const Adapter& adapter, std::span<const LoraSite> sites,
                            const std::string& base_model) {
  const LoraPair& widest =
      *std::max_element(adapter.pairs.begin(), adapter.pairs.end(),
                        [](const LoraPair& x, const LoraPair& y) { return x.rank < y.rank; });
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", base_model},
                           {"inference_mode", true},
                           {"bias", "none"},
                           {"lora_dropout", 0.0},
                           {"r", widest.rank},
                           {"lora_alpha", AlphaOf(widest)},
                           {"target_modules", TargetModulesOf(adapter, sites)}};
  for (size_t i = 0; i < sites.size(); ++i) {
    const LoraPair& pair = adapter.pairs[i];
    if (pair.rank == 0) continue;
    const std::string module = ModuleNameOf(sites[i]);
    if (pair.rank != widest.rank) config["rank_pattern"][module] = pair.rank;
    if (AlphaOf(pair) != AlphaOf(widest)) config["alpha_pattern"][module] = AlphaOf(pair);
  }
  return config;
}

void WritePeftTensors(const std::filesystem::path& path, const Adapter& adapter,
                      std::span<const LoraSite> sites) {
  std::vector<PlannedTensor> plan;
  std::vector<const float*> sources;
  const auto add = [&](std::string name, int rows, int cols, size_t offset) {
    plan.push_back({std::move(name), "F32", {rows, cols}, sizeof(float) * rows * cols});
    sources.push_back(&adapter.values[offset]);
  };
  for (size_t i = 0; i < sites.size(); ++i) {
    const LoraPair& pair = adapter.pairs[i];
    if (pair.rank == 0) continue;
    add(PeftTensorName(sites[i], kPeftSuffixA), pair.rank, sites[i].cols, pair.a);
    add(PeftTensorName(sites[i], kPeftSuffixB), sites[i].rows, pair.rank, pair.b);
  }
  SafetensorsWriter writer(path, plan);
  for (size_t i = 0; i < plan.size(); ++i) {
    const size_t count = plan[i].size_bytes / sizeof(float);
    writer.Append(plan[i].name, std::vector<float>(sources[i], sources[i] + count));
  }
  writer.Close();
}

}  // namespace

void WritePeftFolder(const std::filesystem::path& folder, const Adapter& adapter,
                     std::span<const LoraSite> sites, const std::string& base_model) {
  WritePeftTensors(folder / kPeftWeightsFile, adapter, sites);
  std::ofstream file(folder / kPeftConfigFile, std::ios::binary);
  file << PeftConfigOf(adapter, sites, base_model)
              .dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace)
       << '\n';
  file.close();
  if (!file) RefuseWrite(folder / kPeftConfigFile, errno);
}

}  // namespace nibble
