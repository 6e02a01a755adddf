// Finds a model's folder or GGUF file for a command, with a progress bar on standard error if it
// must download.
#pragma once

#include <filesystem>
#include <string>

namespace nibble {

std::filesystem::path FetchModel(const std::string& model, const std::string& revision);

}  // namespace nibble
