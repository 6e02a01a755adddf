// Writes the checkpoint of a seeded model, by the recipes of seeded_models.py and seeded_gguf.py.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "tests/support/paths.h"

namespace nibble::parity {

// The bytes of a safetensors file. Each recipe has the next seed.
std::string SeededTensorsFile(const nlohmann::json& recipes, uint32_t seed);

// `expected` is a file of expected/seeded. `config_changes` is a JSON merge patch for config.json.
// Returns the path to load.
std::filesystem::path WriteSeededCheckpoint(const std::filesystem::path& expected,
                                            const TemporaryFolder& folder,
                                            const std::string& config_changes = "{}");

}  // namespace nibble::parity
