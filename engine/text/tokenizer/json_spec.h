// Reads a tokenizer's description from the files that transformers saves.
#pragma once

#include <filesystem>

#include "engine/text/tokenizer/spec.h"

namespace nibble {

// Reads tokenizer.json, then the added tokens, BOS and EOS of tokenizer_config.json if there is
// one. Throws Error(kBadModel), naming the file and the part that is broken or not supported.
TokenizerSpec ReadTokenizerSpec(const std::filesystem::path& folder);

}  // namespace nibble
