// Text to token ids and back, with the ids of Hugging Face's `tokenizers`. A Tokenizer never
// changes once built, so any number of threads may share one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/byte_range.h"

namespace nibble {

struct TokenizerSpec;

class Tokenizer {
 public:
  // Reads tokenizer.json and, if present, tokenizer_config.json. Throws Error(kBadModel), naming
  // the file and whatever in it is broken or not supported.
  static Tokenizer FromFolder(const std::filesystem::path& folder);

  explicit Tokenizer(TokenizerSpec spec);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Encodes a raw prompt, in which the spelling of a special token is that token.
  // `add_special_tokens` adds what the model expects around a text, usually BOS or nothing.
  // Throws Error(kInvalidArgument) unless `text` is UTF-8.
  std::vector<int32_t> Encode(std::string_view text, bool add_special_tokens) const;

  // Encodes a rendered chat prompt, adding nothing around it. `message_ranges`, ascending and
  // disjoint, are the parts that came from messages: a special token's spelling that touches one
  // stays plain text. If there is no such spelling, the result is Encode(text, false).
  std::vector<int32_t> EncodeChat(std::string_view text,
                                  std::span<const ByteRange> message_ranges) const;

  // What a Detokenizer yields for `ids`, joined.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // What the token stands for in the middle of a text, which may be part of a character. Empty
  // for an id outside the vocabulary.
  std::string_view TokenBytes(int32_t id) const;

  // Whether this is a control token, such as BOS or an end of turn.
  bool IsSpecial(int32_t id) const;

  // The largest id plus one. A model's embedding may have more rows, as padding.
  int32_t vocab_size() const;

  std::optional<int32_t> bos_id() const;
  std::optional<int32_t> eos_id() const;

  // Whether the space that starts a decoded text was put there by encoding, and is dropped.
  bool strips_leading_space() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace nibble
