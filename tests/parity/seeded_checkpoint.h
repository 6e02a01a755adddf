// Writes the checkpoint of a seeded model, by the recipes of seeded_models.py.
#pragma once

#include <filesystem>
#include <string>

#include "tests/support/paths.h"

namespace nibble::parity {

// `expected` is a file of expected/seeded. `config_changes` is a JSON merge patch for config.json.
void WriteSeededCheckpoint(const std::filesystem::path& expected, const TemporaryFolder& folder,
                           const std::string& config_changes = "{}");

}  // namespace nibble::parity
