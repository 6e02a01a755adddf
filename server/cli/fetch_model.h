// Finds a model's or an adapter's files for a command, with a progress bar on standard error if it
// must download.
#pragma once

#include <filesystem>
#include <string>

#include "server/service/log.h"

namespace nibble {

// Where the log is JSON, progress goes into it, since a bar would stand among its lines.
std::filesystem::path FetchModel(const std::string& model, const std::string& revision,
                                 LogFormat log_format = LogFormat::kText);
std::filesystem::path FetchAdapter(const std::string& adapter, LogFormat log_format);

}  // namespace nibble
