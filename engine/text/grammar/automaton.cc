#include "engine/text/grammar/automaton.h"

#include <algorithm>
#include <utility>

#include "kernels/sampling.h"

namespace nibble::grammar {
namespace {

constexpr int32_t kUnknownRow = -1;
constexpr int32_t kDeadRow = 0;
constexpr size_t kMapEntryBytes = 64;
constexpr int kMaxStringVisits = 512;

}  // namespace

Automaton::Automaton(Terms terms, StringTerms strings, std::shared_ptr<const Vocabulary> vocabulary)
    : terms_(std::move(terms)), strings_(strings), vocabulary_(std::move(vocabulary)) {
  terms_.budget() = {};
  ClassifyBytes();
  RowOf(kNothing);
}

void Automaton::ClassifyBytes() {
  for (const ByteSet& set : terms_.sets()) {
    std::array<int, 512> split;  // By the old class, and whether the set has the byte.
    split.fill(-1);
    num_classes_ = 0;
    for (int byte = 0; byte < 256; ++byte) {
      int& number = split[2 * byte_classes_[byte] + (set[byte] ? 1 : 0)];
      if (number < 0) number = num_classes_++;
      byte_classes_[byte] = static_cast<uint8_t>(number);
    }
  }
}

TermId Automaton::Advance(TermId state, int32_t token) {
  terms_.budget() = {};
  if (token < 0 || token >= vocabulary_->size()) return kNothing;
  if (vocabulary_->is_control(token)) return terms_.Derive(state, SymbolOfToken(token));
  const std::string& text = vocabulary_->text(token);
  return text.empty() ? kNothing : terms_.DeriveText(state, text);
}

TermId Automaton::Adopt(const Automaton& other, TermId state) {
  terms_.budget() = {};
  return terms_.Import(other.terms_, state);
}

std::shared_ptr<const TokenMask> Automaton::MaskOf(TermId state) {
  if (const auto found = masks_.find(state); found != masks_.end()) return found->second;
  terms_.budget() = {};
  const TermId alike = terms_.Import(terms_, state, vocabulary_->max_token_bytes());
  if (const auto found = masks_.find(alike); found != masks_.end()) return found->second;
  std::shared_ptr<const TokenMask> mask = MakeMask(alike);
  return masks_[alike] = std::move(mask);
}

std::shared_ptr<const TokenMask> Automaton::MakeMask(TermId state) {
  auto mask = std::make_shared<TokenMask>();
  mask->may_end = terms_[state].nullable || terms_[state].may_stop;
  std::vector<uint32_t>& words = mask->words;
  words.resize(MaskWords(vocabulary_->size()) + 1);  // With room for the spare token.
  int num_visits = 0;
  if (const std::optional<int> room = RoomInFreeString(state, num_visits)) {
    const std::vector<uint32_t>& plain = vocabulary_->PlainMask(*room);
    std::copy(plain.begin(), plain.end(), words.begin());
    Walk(vocabulary_->trie_without_plain(), state, words);
  } else {
    Walk(vocabulary_->trie(), state, words);
  }
  words.pop_back();
  AddControlTokens(state, words);
  const std::string_view bytes(reinterpret_cast<const char*>(words.data()),
                               words.size() * sizeof(uint32_t));
  return distinct_masks_[mask->may_end ? 1 : 0].try_emplace(bytes, mask).first->second;
}

// How many characters fit, if that alone decides which plain tokens are allowed.
std::optional<int> Automaton::RoomInFreeString(TermId state, int& num_visits) const {
  if (++num_visits > kMaxStringVisits) return std::nullopt;
  const Term& term = terms_[state];
  if (term.kind == Term::Kind::kEither) {
    const std::optional<int> room = RoomInFreeString(term.left, num_visits);
    if (room == kNoLimit) return room;
    const std::optional<int> other = RoomInFreeString(term.right, num_visits);
    return other == kNoLimit || (room && other) ? std::max(room, other) : std::nullopt;
  }
  if (term.kind != Term::Kind::kThen) return std::nullopt;
  const Term& head = terms_[term.left];
  if (head.kind == Term::Kind::kRepeat && head.left == strings_.character &&
      term.right == strings_.quote) {
    return head.counts.max;
  }
  return head.nullable ? std::nullopt : RoomInFreeString(term.left, num_visits);
}

Automaton::Row Automaton::RowOf(TermId state) {
  terms_.budget().Spend(1);
  if (const auto found = rows_.find(state); found != rows_.end()) return found->second;
  terms_.budget().Spend(num_classes_ / 2);
  const auto row = static_cast<Row>(moves_.size());
  moves_.resize(moves_.size() + num_classes_, kUnknownRow);
  row_states_.push_back(state);
  return rows_[state] = row;
}

void Automaton::Walk(const Trie& trie, TermId state, std::vector<uint32_t>& words) {
  std::vector<Row> path(vocabulary_->max_token_bytes() + 1);
  path[0] = RowOf(state);
  for (size_t i = 0; i < trie.size();) {
    const TrieNode node = trie[i];
    const Row row = path[node.depth];
    const int move = row + byte_classes_[node.byte];
    Row next = moves_[move];
    if (next == kUnknownRow) [[unlikely]] {
      next = RowOf(terms_.Derive(row_states_[row / num_classes_], node.byte));
      moves_[move] = next;
    }
    if (next == kDeadRow) {
      i = node.end;
      continue;
    }
    path[node.depth + 1] = next;
    const auto token = static_cast<uint32_t>(node.token);
    words[token / 32] |= uint32_t{1} << token % 32;
    ++i;
  }
}

void Automaton::AddControlTokens(TermId state, std::vector<uint32_t>& words) {
  const std::vector<Symbol>& named = terms_.tokens();
  const bool takes_others =
      terms_.Derive(state, SymbolOfToken(vocabulary_->spare_token())) != kNothing;
  for (const int32_t token : vocabulary_->control_tokens()) {
    const Symbol symbol = SymbolOfToken(token);
    const bool is_named = std::count(named.begin(), named.end(), symbol) > 0;
    if (is_named ? terms_.Derive(state, symbol) != kNothing : takes_others) {
      words[token / 32] |= MaskBit(token);
    }
  }
}

size_t Automaton::bytes() const {
  const size_t num_masks = distinct_masks_[0].size() + distinct_masks_[1].size();
  return terms_.bytes() + moves_.capacity() * sizeof(Row) +
         (rows_.size() + masks_.size()) * kMapEntryBytes +
         num_masks * MaskWords(vocabulary_->size()) * sizeof(uint32_t);
}

}  // namespace nibble::grammar
