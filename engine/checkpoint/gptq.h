// The layout of AutoGPTQ and GPTQModel, in both its versions: levels of 4 or 8 bits with a scale
// and a zero point for each group of inputs.
#pragma once

#include <memory>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/packed_layout.h"

namespace nibble {

// `settings` is config.json's quantization_config; what it lacks comes from `own_file`, which is
// quantize_config.json. Either may be missing. What is not served is refused by name.
std::unique_ptr<PackedLayout> MakeGptqLayout(const JsonNode& settings, const JsonNode& own_file);

}  // namespace nibble
