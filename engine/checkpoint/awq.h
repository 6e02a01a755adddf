// AutoAWQ's GEMM layout: 4-bit levels with a scale and a zero point for each group of inputs.
#pragma once

#include <memory>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/packed_layout.h"

namespace nibble {

// `settings` is config.json's quantization_config. What is not served is refused by name.
std::unique_ptr<PackedLayout> MakeAwqLayout(const JsonNode& settings);

}  // namespace nibble
