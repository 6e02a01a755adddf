// --override-generation-config: the operator's defaults for sampling, which beat the model's.
#pragma once

#include <CLI/CLI.hpp>

#include "engine/base/sampling_defaults.h"

namespace nibble {

// `overrides` must outlive `command`.
void AddSamplingFlag(CLI::App& command, SamplingDefaults& overrides);

SamplingDefaults Overridden(const SamplingDefaults& defaults, const SamplingDefaults& overrides);

}  // namespace nibble
