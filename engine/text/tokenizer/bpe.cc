#include "engine/text/tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/tokenizer/byte_alphabet.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

constexpr std::string_view kSpaceMark = "▁";

}  // namespace

Bpe::Bpe(BpeSpec spec, std::vector<bool> is_special)
    : byte_level_(spec.byte_level),
      ignore_merges_(spec.ignore_merges),
      fuse_unknown_(spec.fuse_unknown),
      unknown_id_(spec.unknown_id.value_or(kNoToken)),
      is_special_(std::move(is_special)),
      spellings_(std::move(spec.tokens)),
      merges_(spec.merges.size()) {
  for (size_t rank = 0; rank < spec.merges.size(); ++rank) AddMerge(spec.merges[rank], rank);
  for (int byte = 0; byte < 256; ++byte) {
    std::string spelling;
    if (byte_level_) {
      AppendByteLevelSpelling(std::string(1, static_cast<char>(byte)), spelling);
    } else if (spec.byte_fallback) {
      spelling = FallbackSpelling(byte);
    }
    byte_ids_[byte] = FindOrdinary(spelling);
  }
}

void Bpe::AddMerge(const BpeSpec::Merge& merge, uint32_t rank) {
  const std::string_view joined = merge.joined;
  const std::string_view left = joined.substr(0, merge.left_size);
  const std::string_view right = joined.substr(merge.left_size);
  const MergeTable::Merge entry{spellings_.Find(left), spellings_.Find(right), rank,
                                spellings_.Find(joined)};
  if (entry.left == kNoToken || entry.right == kNoToken || entry.joined == kNoToken) {
    throw Error(ErrorKind::kBadModel, "the merge of '" + std::string(left) + "' and '" +
                                          std::string(right) +
                                          "' needs a token that is not in the vocabulary");
  }
  if (is_special_[entry.joined]) return;
  merges_.Insert(entry);
  if (right.starts_with(kSpaceMark)) joins_space_mark_.set(static_cast<uint8_t>(left.back()));
}

int32_t Bpe::FindOrdinary(std::string_view spelling) const {
  const int32_t id = spellings_.Find(spelling);
  return id != kNoToken && is_special_[id] ? kNoToken : id;
}

int32_t Bpe::FindWholeWord(std::string_view word, Scratch& scratch) const {
  if (!byte_level_) return FindOrdinary(word);
  scratch.spelling.clear();
  AppendByteLevelSpelling(word, scratch.spelling);
  return FindOrdinary(scratch.spelling);
}

// A SentencePiece-style "word" is the whole text. It can be cut before any space mark that no merge
// joins to what precedes it, which gives the same tokens from far smaller heaps.
size_t Bpe::IndependentPrefixSize(std::string_view word) const {
  if (byte_level_ || spellings_.Find(kSpaceMark) == kNoToken) return word.size();
  size_t cut = word.find(kSpaceMark, 1);
  while (cut != std::string_view::npos && joins_space_mark_[static_cast<uint8_t>(word[cut - 1])]) {
    cut = word.find(kSpaceMark, cut + 1);
  }
  return std::min(cut, word.size());
}

void Bpe::StartSymbols(std::string_view word, std::vector<Scratch::Symbol>& symbols) const {
  symbols.clear();
  const auto push = [&](int32_t id) {
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, index - 1, index + 1});
  };
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  while (!word.empty()) {
    const std::string_view unit = word.substr(0, byte_level_ ? 1 : FirstCharacter(word).size);
    word.remove_prefix(unit.size());
    const int32_t id = byte_level_ ? byte_id(unit[0]) : FindOrdinary(unit);
    if (id != kNoToken) {
      push(id);
    } else if (std::all_of(unit.begin(), unit.end(), [&](char b) { return byte_id(b) >= 0; })) {
      for (const char byte : unit) push(byte_id(byte));
    } else if (unknown_id_ != kNoToken) {
      if (!fuse_unknown_ || symbols.empty() || symbols.back().id != unknown_id_) push(unknown_id_);
    }
  }
}

void Bpe::MergeSymbols(Scratch& scratch) const {
  std::vector<Scratch::Symbol>& symbols = scratch.symbols;
  std::vector<uint64_t>& heap = scratch.candidates;
  const auto count = static_cast<int32_t>(symbols.size());
  const auto merge_at = [&](int32_t left) -> const MergeTable::Merge* {
    if (left < 0 || symbols[left].id == kNoToken || symbols[left].next == count) return nullptr;
    const MergeTable::Merge& merge = merges_.Find(symbols[left].id, symbols[symbols[left].next].id);
    return merge.joined == kNoToken ? nullptr : &merge;
  };
  const auto consider = [&](int32_t left) {
    if (const MergeTable::Merge* merge = merge_at(left)) {
      heap.push_back(uint64_t{merge->rank} << 32 | static_cast<uint32_t>(left));
      std::push_heap(heap.begin(), heap.end(), std::greater<>());
    }
  };

  for (int32_t left = 0; left < count; ++left) consider(left);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater<>());
    const auto left = static_cast<int32_t>(heap.back() & 0xFFFFFFFF);
    const uint64_t rank = heap.back() >> 32;
    heap.pop_back();
    const MergeTable::Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has changed since.

    Scratch::Symbol& right = symbols[symbols[left].next];
    right.id = kNoToken;
    symbols[left].id = merge->joined;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    consider(symbols[left].previous);
    consider(left);
  }
}

void Bpe::Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (const int32_t id = ignore_merges_ ? FindWholeWord(word, scratch) : kNoToken; id != kNoToken) {
    ids.push_back(id);
    return;
  }
  while (!word.empty()) {
    const size_t size = IndependentPrefixSize(word);
    StartSymbols(word.substr(0, size), scratch.symbols);
    MergeSymbols(scratch);
    for (const Scratch::Symbol& symbol : scratch.symbols) {
      if (symbol.id != kNoToken) ids.push_back(symbol.id);
    }
    word.remove_prefix(size);
  }
}

}  // namespace nibble
