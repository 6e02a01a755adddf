// The flags with which a subcommand gets into a running server.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "server/service/client_access.h"

namespace nibble {

// Of a variable that lists keys, as a server's may.
std::string FirstKeyOf(const std::string& list);

// What is wrong with a key, or nothing. It is written into a header, which a line end would split.
std::string CheckClientKey(const std::string& key);

// `access` must outlive `command`.
void AddClientFlags(CLI::App& command, ClientAccess& access);

}  // namespace nibble
