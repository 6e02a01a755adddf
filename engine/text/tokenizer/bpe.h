// Byte-pair encoding of one word: start from its characters or bytes, and keep joining the
// neighbours whose merge has the lowest rank, leftmost first.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/tokenizer/bpe_tables.h"
#include "engine/text/tokenizer/spec.h"

namespace nibble {

class Bpe {
 public:
  // Memory that one caller reuses from word to word.
  struct Scratch {
    struct Symbol {
      int32_t id;  // kNoToken once joined to its left neighbour.
      int32_t previous;
      int32_t next;
    };

    std::vector<Symbol> symbols;
    std::vector<uint64_t> candidates;  // A min-heap of rank << 32 | index of the left symbol.
    std::string spelling;
  };

  // Ids marked in `is_special` are never made from text. Throws Error(kBadModel) if a merge names
  // a token that the vocabulary lacks.
  Bpe(BpeSpec spec, std::vector<bool> is_special);

  // Appends the tokens of `word`, which is valid UTF-8.
  void Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

 private:
  void AddMerge(const BpeSpec::Merge& merge, uint32_t rank);
  int32_t FindOrdinary(std::string_view spelling) const;
  int32_t FindWholeWord(std::string_view word, Scratch& scratch) const;
  size_t IndependentPrefixSize(std::string_view word) const;
  void StartSymbols(std::string_view word, std::vector<Scratch::Symbol>& symbols) const;
  void MergeSymbols(Scratch& scratch) const;

  bool byte_level_;
  bool ignore_merges_;
  bool fuse_unknown_;
  int32_t unknown_id_;
  std::vector<bool> is_special_;
  SpellingIndex spellings_;
  MergeTable merges_;
  std::array<int32_t, 256> byte_ids_{};  // The token for each raw byte, or kNoToken.
  std::bitset<256> joins_space_mark_;    // The bytes that some token has just before a "▁".
};

}  // namespace nibble
