// The flags with which a subcommand gets into a running server.
#pragma once

#include <CLI/CLI.hpp>

#include "server/service/client_access.h"

namespace nibble {

// `access` must outlive `command`.
void AddClientFlags(CLI::App& command, ClientAccess& access);

}  // namespace nibble
