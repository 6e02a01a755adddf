// Runs compiled terms over tokens. States, the table of moves between them and masks are all made
// when first needed, and kept.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/text/grammar/grammar.h"
#include "engine/text/grammar/json_syntax.h"
#include "engine/text/grammar/terms.h"
#include "engine/text/grammar/vocabulary.h"

namespace nibble::grammar {

// For one thread at a time. Each method that takes a state has a budget of its own.
class Automaton {
 public:
  // `terms` are frozen.
  Automaton(Terms terms, StringTerms strings, std::shared_ptr<const Vocabulary> vocabulary);

  TermId Advance(TermId state, int32_t token);  // kNothing if the token is not allowed.
  std::shared_ptr<const TokenMask> MaskOf(TermId state);
  // The same state here, from an automaton of the same frozen terms.
  TermId Adopt(const Automaton& other, TermId state);

  size_t bytes() const;

 private:
  using Row = int32_t;  // Where a state's moves start in moves_.

  void ClassifyBytes();
  Row RowOf(TermId state);
  void Walk(const Trie& trie, TermId state, std::vector<uint32_t>& words);
  std::optional<int> RoomInFreeString(TermId state, int& num_visits) const;
  void AddControlTokens(TermId state, std::vector<uint32_t>& words);
  std::shared_ptr<const TokenMask> MakeMask(TermId state);

  Terms terms_;
  StringTerms strings_;
  std::shared_ptr<const Vocabulary> vocabulary_;

  std::array<uint8_t, 256> byte_classes_{};  // Bytes of one class are alike to every term.
  int num_classes_ = 1;
  std::vector<Row> moves_;
  std::vector<TermId> row_states_;
  std::unordered_map<TermId, Row> rows_;

  std::unordered_map<TermId, std::shared_ptr<const TokenMask>> masks_;
  // By may_end and then by their bytes, since many states have the same.
  std::unordered_map<std::string_view, std::shared_ptr<const TokenMask>> distinct_masks_[2];
};

}  // namespace nibble::grammar
