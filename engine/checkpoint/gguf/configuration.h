// Restates a GGUF file's metadata as the files of transformers, so that nothing above this folder
// has a second way to describe a model.
#pragma once

#include "engine/checkpoint/gguf/file.h"
#include "engine/checkpoint/json_node.h"

namespace nibble {

// The tensors that are settings of the rotary embedding: a divisor for each frequency.
inline constexpr const char* kGgufRopeFactors = "rope_freqs.weight";
inline constexpr const char* kGgufShortRopeFactors = "rope_factors_short.weight";
inline constexpr const char* kGgufLongRopeFactors = "rope_factors_long.weight";

// Its config.json. What is not served is refused by its GGUF name.
JsonNode GgufModelConfig(const GgufFile& file);

// Its generation_config.json.
JsonNode GgufGenerationConfig(const GgufFile& file);

}  // namespace nibble
