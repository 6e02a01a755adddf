// The names that transformers and PEFT give to a decoder's linear layers.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nibble {

// PEFT's name for a tensor is kPeftPrefix, the module's name, and one of the other two.
constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kPeftSuffixA = ".lora_A.weight";
constexpr std::string_view kPeftSuffixB = ".lora_B.weight";

// Where a decoder's layers lie: in a text model, in a multimodal one, and in that one's published
// files. An adapter that was made under any of them fits a model that goes by another.
constexpr std::string_view kTextLayers = "model.layers.";
constexpr std::string_view kMultimodalLayers = "model.language_model.layers.";
constexpr std::string_view kPublishedLayers = "language_model.model.layers.";

// Such as "3.mlp.up_proj"; nothing for a module that is not in a layer of the decoder.
inline std::optional<std::string> NameWithinLayers(std::string_view module) {
  for (const std::string_view layers : {kTextLayers, kMultimodalLayers, kPublishedLayers}) {
    if (module.starts_with(layers)) return std::string(module.substr(layers.size()));
  }
  return std::nullopt;
}

}  // namespace nibble
