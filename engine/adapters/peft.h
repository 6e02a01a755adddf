// Adapters as PEFT saves them: a folder with a configuration and a file of tensors.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "engine/model/adapter.h"

namespace nibble {

constexpr char kPeftConfigFile[] = "adapter_config.json";
constexpr char kPeftWeightsFile[] = "adapter_model.safetensors";

// Gives what PEFT would add to a model with these sites, or throws Error(kBadModel) and names what
// cannot be honoured. Every rank is at most `max_rank`.
Adapter ReadPeftFolder(const std::filesystem::path& folder, std::span<const LoraSite> sites,
                       int max_rank);

// The least `max_rank` that the folder could need. It reads no values, and throws as the above.
int LargestPeftRank(const std::filesystem::path& folder);

// Writes the two files, in fp32, into a folder that exists and has neither; a StagedFolder makes
// that atomic and durable. `base_model` is the name from which PEFT would load the model. Throws
// Error(kUnavailable) if a file cannot be written.
void WritePeftFolder(const std::filesystem::path& folder, const Adapter& adapter,
                     std::span<const LoraSite> sites, const std::string& base_model);

}  // namespace nibble
