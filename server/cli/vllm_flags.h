// Lets a command line that was written for vLLM start this server.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

namespace nibble {

// Adds, unlisted, the flags of vLLM that nibble has no use for. One that would change what is
// served is refused; any other adds a line for the log to `notes`, which must outlive `command`.
void AddVllmFlags(CLI::App& command, std::vector<std::string>& notes);

// Turns vLLM's names of packed formats, which a checkpoint here declares by itself, into "none".
CLI::Validator PackedFormatAsNone(std::vector<std::string>& notes);

// "32k" is 32000 and "32K" is 32768; "auto" and "-1" are 0, for as much as fits. Throws
// CLI::ParseError.
int ParseContextLength(const std::string& text);

// vLLM takes some lists as one JSON array. It arrives here split at its commas, with its quotes.
std::string UnquoteListItem(const std::string& item);

// The words after the program's name, with a subcommand's flags in their own spelling:
// "--max_model_len" becomes "--max-model-len", and "-tp" becomes "--tensor-parallel-size".
std::vector<std::string> RespellFlags(const CLI::App& program, std::vector<std::string> words);

}  // namespace nibble
