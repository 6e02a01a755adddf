// Rebuilds, from the vocabulary that a GGUF file embeds, the tokenizer that it was made from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/tokenizer/spec.h"

namespace nibble {

// The file's `tokenizer.ggml.*` keys, and its architecture.
struct GgufVocabulary {
  std::string architecture;
  std::string model;  // "llama" for SentencePiece, "gpt2" for byte-level BPE.
  std::string pre;    // For "gpt2": names the rules that split a text into words.
  std::vector<std::string> tokens;
  std::vector<double> token_types;
  std::vector<double> scores;
  std::vector<std::string> merges;
  std::optional<int32_t> bos_id;  // These three are indices of `tokens`.
  std::optional<int32_t> eos_id;
  std::optional<int32_t> unknown_id;
  std::optional<bool> add_bos;
  bool add_eos = false;
  bool add_space_prefix = true;
};

// GGUF keeps only one of a model's stop tokens, so its readers know the others by their spelling.
bool SpellsEndOfTurn(std::string_view token);

// Throws Error(kBadModel), naming the key that is broken or not supported.
TokenizerSpec MakeGgufTokenizerSpec(GgufVocabulary vocabulary);

}  // namespace nibble
