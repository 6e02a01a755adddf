// Searches UTF-8 text for a literal or a regular expression, through PCRE2's JIT. Character
// classes follow the installed PCRE2's Unicode version (14 in PCRE2 10.42), so a letter or digit
// that is newer splits as a symbol does.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "engine/base/byte_range.h"
#include "engine/text/tokenizer/spec.h"

struct pcre2_real_code_8;

namespace nibble {

class CompiledPattern {
 public:
  // Throws Error(kBadModel) if the pattern is malformed, or would not mean to PCRE2 what it means
  // to Oniguruma.
  explicit CompiledPattern(const TextPattern& pattern);

  // The first non-empty match at or after `from` in `text`, which must be valid UTF-8.
  std::optional<ByteRange> Find(std::string_view text, size_t from) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace nibble
