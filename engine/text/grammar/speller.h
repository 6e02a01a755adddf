// Turns languages of characters into terms over bytes, which hold only valid UTF-8.
#pragma once

#include <map>

#include "engine/text/grammar/char_dfa.h"

namespace nibble::grammar {

class Speller {
 public:
  enum class Style { kPlain, kJsonString };

  Speller(Terms& terms, Style style) : terms_(terms), style_(style) {}

  TermId Character(const CharSet& set);
  TermId Spell(const Regex& regex, Counts length = {});
  TermId Spell(const CharDfa& dfa, Counts length = {});

 private:
  TermId Utf8(const CharSet& set);
  TermId Utf8Bytes(const CharSet& set, char32_t base, int num_following, int first_byte, int count);
  TermId Escape(const CharSet& set);

  Terms& terms_;
  Style style_;
  std::map<CharSet, TermId> characters_;
};

}  // namespace nibble::grammar
