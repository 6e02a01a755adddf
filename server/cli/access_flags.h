// The flags of `nibble serve` that say who gets in, and how: keys and TLS.
#pragma once

#include "server/cli/serve_flags.h"

namespace nibble {

void AddAccessFlags(CLI::App& command, ServeFlags& flags);

// Reads the files that they name, so that a fault shows before the model is loaded. Throws
// CLI::ParseError.
void ReadAccessFiles(ServeFlags& flags);

}  // namespace nibble
