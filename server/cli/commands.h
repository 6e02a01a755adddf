// The subcommands of `nibble`. Each adds its flags to the program and runs when it is chosen,
// throwing on failure. One that has told the user already throws CLI::RuntimeError with its status.
#pragma once

#include <CLI/CLI.hpp>

namespace nibble {

void AddServeCommand(CLI::App& program);
void AddChatCommand(CLI::App& program);
void AddTuneCommand(CLI::App& program);
void AddDownloadCommand(CLI::App& program);
void AddInspectCommand(CLI::App& program);
void AddQuantizeCommand(CLI::App& program);
void AddPerplexityCommand(CLI::App& program);
void AddBenchCommand(CLI::App& program);

}  // namespace nibble
