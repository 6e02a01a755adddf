#include "server/cli/adapter_flags.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "engine/adapters/peft.h"
#include "engine/checkpoint/json_node.h"
#include "server/cli/fetch_model.h"

namespace nibble {
namespace {

constexpr int kDefaultLoraRank = 16;
constexpr int kLargestLoraRank = 256;
constexpr int kMostLoraSlots = 64;

// NAME=PATH, or {"name": NAME, "path": PATH}.
AdapterFlags::Module ParseLoraModule(const std::string& text) {
  AdapterFlags::Module module;
  if (text.starts_with('{')) {
    try {
      const JsonNode json = JsonNode::Parse(text, "--lora-modules");
      module = {json["name"].String(), json["path"].String()};
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
  } else if (const size_t equals = text.find('='); equals != std::string::npos) {
    module = {text.substr(0, equals), text.substr(equals + 1)};
  }
  if (module.name.empty() || module.path.empty()) {
    throw CLI::ValidationError("--lora-modules takes NAME=PATH, not " + text);
  }
  return module;
}

std::vector<AdapterFlags::Module> ParseLoraModules(const std::vector<std::string>& texts) {
  std::vector<AdapterFlags::Module> modules;
  for (const std::string& text : texts) {
    const AdapterFlags::Module module = ParseLoraModule(text);
    const auto is_namesake = [&](const auto& other) { return other.name == module.name; };
    if (std::any_of(modules.begin(), modules.end(), is_namesake)) {
      throw CLI::ValidationError("--lora-modules has the name " + module.name + " twice");
    }
    modules.push_back(module);
  }
  return modules;
}

// vLLM has a variable in place of our flag.
bool VllmAllowsRuntimeAdapters() {
  const char* const found = std::getenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
  const std::string value = CLI::detail::to_lower(found == nullptr ? "" : found);
  return value == "1" || value == "true";
}

}  // namespace

void AddAdapterFlags(CLI::App& command, ServeFlags& flags) {
  AdapterFlags& adapters = flags.adapters;
  command.option_defaults()->group("Adapters");
  command.add_flag("--enable-lora,!--no-enable-lora", adapters.enabled,
                   "Keep slots for LoRA adapters; whatever brings adapters implies it");
  const auto set_modules = [&adapters](const std::vector<std::string>& texts) {
    adapters.modules = ParseLoraModules(texts);
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--lora-modules", set_modules, "Serve these PEFT folders, or Hugging Face names")
      ->type_name("NAME=PATH");
  command.add_flag("--allow-runtime-lora-updating", flags.service.runtime_adapters,
                   "Let admins load any adapter on this machine's disks, and unload it");
  command.add_option("--max-loras", adapters.max_loras, "Adapters in one step; others wait")
      ->check(CLI::Range(1, kMostLoraSlots).description(""))
      ->type_name("N")
      ->capture_default_str();
  command
      .add_option("--max-lora-rank", adapters.max_rank,
                  "The largest rank; by default 16, or what --lora-modules need")
      ->check(CLI::Range(1, kLargestLoraRank).description(""))
      ->type_name("N");
}

void PrepareAdapters(ServeFlags& flags) {
  AdapterFlags& adapters = flags.adapters;
  if (adapters.enabled && VllmAllowsRuntimeAdapters()) flags.service.runtime_adapters = true;
  const bool wanted = adapters.enabled || !adapters.modules.empty() ||
                      flags.service.runtime_adapters || flags.backend.training_bytes;
  if (!wanted) return;
  int needed_rank = kDefaultLoraRank;
  for (AdapterFlags::Module& module : adapters.modules) {
    module.path = FetchAdapter(module.path, flags.log_format);
    needed_rank = std::max(needed_rank, LargestPeftRank(module.path));
  }
  flags.backend.max_adapters = adapters.max_loras;
  flags.backend.max_adapter_rank =
      adapters.max_rank > 0 ? adapters.max_rank : std::min(needed_rank, kLargestLoraRank);
  spdlog::info("adapters: up to {} in a step, of rank up to {}", flags.backend.max_adapters,
               flags.backend.max_adapter_rank);
}

void LoadAdapterModules(const AdapterFlags& flags, AdapterRegistry& registry) {
  for (const AdapterFlags::Module& module : flags.modules) {
    try {
      registry.Load(module.name, module.path, /*replace=*/false);
    } catch (const Error& error) {
      throw Error(error.kind(), "--lora-modules " + module.name + ": " + error.what());
    }
    spdlog::info("adapter {}: {}", module.name, module.path);
  }
}

}  // namespace nibble
