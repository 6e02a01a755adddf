// A tokenizer whose tokens are single bytes, and <s> and </s>.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "engine/text/tokenizer/byte_alphabet.h"
#include "engine/text/tokenizer/spec.h"
#include "engine/text/tokenizer/tokenizer.h"

namespace nibble::test {

constexpr int32_t kBosToken = 256;  // <s>
constexpr int32_t kEosToken = 257;  // </s>

inline Tokenizer MakeByteTokenizer() {
  TokenizerSpec spec{
      .added_tokens = {{kBosToken, "<s>", true}, {kEosToken, "</s>", true}},
      .bpe = {.tokens = std::vector<std::string>(256), .byte_level = true},
      .leading_ids = {kBosToken},
      .decoder = {.byte_level = true},
      .bos_id = kBosToken,
      .eos_id = kEosToken,
  };
  for (int byte = 0; byte < 256; ++byte) {
    AppendByteLevelSpelling(std::string(1, static_cast<char>(byte)), spec.bpe.tokens[byte]);
  }
  return Tokenizer(std::move(spec));
}

}  // namespace nibble::test
