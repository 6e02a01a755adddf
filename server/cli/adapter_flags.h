// The flags of `nibble serve` that concern adapters, and what they do at start-up.
#pragma once

#include "server/cli/serve_flags.h"

namespace nibble {

// `flags` must outlive `command`.
void AddAdapterFlags(CLI::App& command, ServeFlags& flags);

// Before the model is loaded: downloads the adapters that are on the hub, and sizes the slots.
void PrepareAdapters(ServeFlags& flags);
void LoadAdapterModules(const AdapterFlags& flags, AdapterRegistry& registry);

}  // namespace nibble
