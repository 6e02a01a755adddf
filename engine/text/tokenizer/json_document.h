// Parses tokenizer.json. Its vocabulary and merges, nearly all of the file, go straight into their
// final form; as a tree of JSON values they would take several times longer to read.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "engine/text/tokenizer/spec.h"

namespace nibble {

// Fills `bpe.tokens` and `bpe.merges` and returns the rest of the document. Throws
// Error(kBadModel).
nlohmann::json ParseTokenizerDocument(std::string_view text, BpeSpec& bpe);

// Throws Error(kBadModel) if `id` is negative or too large for any real vocabulary.
int32_t CheckedTokenId(int64_t id);

}  // namespace nibble
