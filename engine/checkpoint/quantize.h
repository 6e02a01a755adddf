// Quantizes plain weights as they are read, by rounding to the nearest level in groups of 32 inputs
// with fp16 scales.
#pragma once

#include <memory>
#include <string>

#include "engine/checkpoint/json_node.h"
#include "kernels/weights.h"

namespace nibble {

enum class Quantization {
  kNone,
  kInt4,  // With zero points. A model's embedding table and head get kInt8.
  kInt8,  // Symmetric, with levels from -127 to 127.
};

// A view of `weights` that quantizes the rows asked for. Weights that are already quantized, or
// whose width is no multiple of 32, come back as they are. A weight that is not finite, or too
// large for an fp16 scale, makes ReadRows throw an Error(kBadModel) that names `layer`.
std::shared_ptr<const WeightSource> Quantize(std::shared_ptr<const WeightSource> weights,
                                             Quantization quantization, const std::string& layer);

// `nibble quantize` records this in config.json, as nibble.format_version. Every release must open
// the folders of every version up to its own.
//   1: compressed-tensors, with the embedding table and the head plain, and served in 8 bits.
constexpr int kQuantizedFormatVersion = 1;

// How to load a folder with this config.json: as `asked`, or as `nibble quantize` meant it to be if
// nothing was asked. Throws Error(kBadModel) for a later format version.
Quantization ImpliedQuantization(const JsonNode& config, Quantization asked);

}  // namespace nibble
