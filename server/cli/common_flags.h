// Flags and checks that several subcommands have. What a flag sets must outlive its command.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace nibble {

// For a flag whose empty value, as from an unset shell variable, would pass for its absence.
inline std::string CheckNotEmpty(const std::string& text) {
  return text.empty() ? "must not be empty" : "";
}

// The file must exist.
inline CLI::Option* AddFileFlag(CLI::App& command, const std::string& name, std::string& path,
                                const std::string& help) {
  return command.add_option(name, path, help)
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
}

inline void AddRevisionFlag(CLI::App& command, std::string& revision) {
  command.add_option("--revision", revision, "A branch, tag or commit on the hub");
}

}  // namespace nibble
