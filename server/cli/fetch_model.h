// Finds a model's or an adapter's files for a command, with a progress bar on standard error if it
// must download.
#pragma once

#include <filesystem>
#include <string>

namespace nibble {

std::filesystem::path FetchModel(const std::string& model, const std::string& revision);
std::filesystem::path FetchAdapter(const std::string& adapter);

}  // namespace nibble
