// Gives a command's flags values from NIBBLE_* variables and from a TOML file.
//
// Only flags that have no value yet are touched, so the source applied first wins. A value goes
// through its flag's own checks, and a wrong one throws a CLI::ParseError that says where it is.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>

namespace nibble {

// `--max-model-len` is NIBBLE_MAX_MODEL_LEN. A list is separated by commas.
void ApplyEnvironment(CLI::App& command);

// `--max-model-len` is the key `max-model-len` or `max_model_len`. Other keys are errors.
void ApplyConfigFile(CLI::App& command, const std::filesystem::path& path);

}  // namespace nibble
