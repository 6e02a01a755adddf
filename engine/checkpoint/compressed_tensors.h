// The `pack-quantized` layout of the compressed-tensors library: weight-only integers of 4 or 8
// bits, with a scale and perhaps a zero point for each group of inputs or each row.
#pragma once

#include <memory>

#include "engine/checkpoint/json_node.h"
#include "engine/checkpoint/packed_layout.h"

namespace nibble {

// `settings` is config.json's quantization_config. What is not served is refused by name.
std::unique_ptr<PackedLayout> MakeCompressedTensorsLayout(const JsonNode& settings);

}  // namespace nibble
