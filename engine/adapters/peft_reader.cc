#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <system_error>

#include "engine/adapters/module_names.h"
#include "engine/adapters/peft.h"
#include "engine/adapters/peft_config.h"
#include "engine/base/error.h"
#include "engine/checkpoint/safetensors.h"

namespace nibble {
namespace {

constexpr uintmax_t kMaxPeftConfigBytes = 1 << 20;

[[noreturn]] void RefuseAdapter(const std::filesystem::path& folder, const std::string& problem) {
  throw Error(ErrorKind::kBadModel, "the adapter " + folder.string() + " " + problem);
}

// Regular files alone: opening a pipe would wait for ever.
void CheckPeftFiles(const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return is_regular_file(folder / name, ignored); };
  if (!is_directory(folder, ignored)) RefuseAdapter(folder, "is not a folder");
  if (!has(kPeftConfigFile)) RefuseAdapter(folder, std::string("has no ") + kPeftConfigFile);
  if (file_size(folder / kPeftConfigFile, ignored) > kMaxPeftConfigBytes) {
    RefuseAdapter(folder, std::string("has an ") + kPeftConfigFile + " of over 1 MiB");
  }
  if (has(kPeftWeightsFile)) return;
  RefuseAdapter(folder, std::string("has no ") + kPeftWeightsFile +
                            (has("adapter_model.bin")
                                 ? "; adapter_model.bin is a pickle, so save it again with PEFT"
                                 : ""));
}

bool Mentions(const Tensor& tensor, std::string_view word) {
  return tensor.name.find(word) != std::string::npos;
}

// Adapters that target every q_proj have these too, and text never passes through them.
bool ServesImages(const Tensor& tensor) {
  return Mentions(tensor, ".vision_tower.") || Mentions(tensor, ".multi_modal_projector.");
}

// The module whose A or B this is.
std::string ModuleOf(const Tensor& tensor) {
  if (Mentions(tensor, "embed_tokens") || Mentions(tensor, "lm_head")) {
    tensor.Refuse("changes the embeddings or lm_head; only the layers' projections are adapted");
  }
  if (Mentions(tensor, "lora_magnitude")) tensor.Refuse("belongs to DoRA, which is not served");
  std::string_view name = tensor.name;
  if (name.ends_with(".bias")) tensor.Refuse("is a bias, and adapters with biases are not served");
  if (!name.ends_with(kPeftSuffixA) && !name.ends_with(kPeftSuffixB)) {
    tensor.Refuse("is neither a lora_A.weight nor a lora_B.weight");
  }
  name.remove_suffix(kPeftSuffixA.size());
  if (name.starts_with(kPeftPrefix)) name.remove_prefix(kPeftPrefix.size());
  return std::string(name);
}

struct SiteTensors {
  std::string module;
  const Tensor* a = nullptr;
  const Tensor* b = nullptr;
};

// One entry a site. As in PEFT, the tensors of a module that is not targeted are left out.
std::vector<SiteTensors> MatchTensors(const SafetensorsFile& file, const PeftConfig& config,
                                      std::span<const LoraSite> sites) {
  std::map<std::string, size_t> site_numbers;
  for (size_t i = 0; i < sites.size(); ++i) {
    if (const auto name = NameWithinLayers(sites[i].name)) site_numbers[*name] = i;
  }
  std::vector<SiteTensors> matches(sites.size());
  for (const auto& [name, tensor] : file.tensors()) {
    if (ServesImages(tensor)) continue;
    const std::string module = ModuleOf(tensor);
    const auto site = site_numbers.find(NameWithinLayers(module).value_or(""));
    if (site == site_numbers.end()) {
      tensor.Refuse("matches no layer of this model; was the adapter made for another?");
    }
    if (!config.Targets(module, /*layer=*/std::stoi(site->first))) continue;
    SiteTensors& match = matches[site->second];
    const Tensor*& place = name.ends_with(kPeftSuffixA) ? match.a : match.b;
    if (place != nullptr) tensor.Refuse("is for the same layer as " + place->name);
    place = &tensor;
    match.module = module;
  }
  return matches;
}

void CheckLoraShape(const Tensor& tensor, const TensorShape& shape) {
  if (tensor.shape == shape) return;
  tensor.Refuse("has the shape " + FormatShape(tensor.shape) + ", but this model and the rank in " +
                kPeftConfigFile + " need " + FormatShape(shape));
}

LoraPair PairOf(const SiteTensors& match, const LoraSite& site, const PeftConfig& config,
                int max_rank) {
  if (!match.a && !match.b) return {};
  if (!match.a) match.b->Refuse("has no lora_A beside it");
  if (!match.b) match.a->Refuse("has no lora_B beside it");
  const int rank = config.Rank(match.module);
  CheckLoraShape(*match.a, {rank, site.cols});
  CheckLoraShape(*match.b, {site.rows, rank});
  if (rank > max_rank) {
    match.a->Refuse("has the rank " + std::to_string(rank) + ", but --max-lora-rank is " +
                    std::to_string(max_rank));
  }
  return {.rank = rank, .scale = config.Scale(match.module)};
}

void ReadFiniteValues(const Tensor& tensor, float* out) {
  const size_t count = tensor.shape[0] * tensor.shape[1];
  tensor.ReadFloats(0, count, out);
  if (!std::all_of(out, out + count, [](float value) { return std::isfinite(value); })) {
    tensor.Refuse("has a value that is not finite");
  }
}

}  // namespace

Adapter ReadPeftFolder(const std::filesystem::path& folder, std::span<const LoraSite> sites,
                       int max_rank) {
  CheckPeftFiles(folder);
  const PeftConfig config(folder / kPeftConfigFile);
  const SafetensorsFile file(folder / kPeftWeightsFile);
  const std::vector<SiteTensors> matches = MatchTensors(file, config, sites);
  std::vector<LoraPair> pairs(sites.size());
  for (size_t i = 0; i < sites.size(); ++i) {
    pairs[i] = PairOf(matches[i], sites[i], config, max_rank);
  }
  Adapter adapter = LayOutAdapter(sites, std::move(pairs));
  if (adapter.values.empty()) {
    RefuseAdapter(folder, "matches no layer of this model: it has no tensor for one that its " +
                              std::string("target_modules choose"));
  }
  for (size_t i = 0; i < sites.size(); ++i) {
    if (adapter.pairs[i].rank == 0) continue;
    ReadFiniteValues(*matches[i].a, &adapter.values[adapter.pairs[i].a]);
    ReadFiniteValues(*matches[i].b, &adapter.values[adapter.pairs[i].b]);
  }
  return adapter;
}

int LargestPeftRank(const std::filesystem::path& folder) {
  CheckPeftFiles(folder);
  const SafetensorsFile file(folder / kPeftWeightsFile);
  int64_t rank = 0;
  for (const auto& [name, tensor] : file.tensors()) {
    if (!name.ends_with(kPeftSuffixA) || tensor.shape.empty() || ServesImages(tensor)) continue;
    rank = std::max(rank, tensor.shape[0]);
  }
  return std::min<int64_t>(rank, std::numeric_limits<int>::max());
}

}  // namespace nibble
