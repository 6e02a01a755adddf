#include "engine/text/grammar/vocabulary.h"

#include <algorithm>

#include "engine/text/tokenizer/tokenizer.h"
#include "engine/text/tokenizer/unicode.h"
#include "kernels/sampling.h"

namespace nibble::grammar {
namespace {

// Longer tokens are walked, since each length takes a mask.
constexpr int kMaxPlainCharacters = 32;

std::optional<int> NumPlainCharacters(std::string_view text) {
  int count = 0;
  for (const char each : text) {
    const auto byte = static_cast<uint8_t>(each);
    if (byte < 0x20 || byte == '"' || byte == '\\') return std::nullopt;
    count += (byte & 0xC0) == 0x80 ? 0 : 1;
  }
  if (count > kMaxPlainCharacters || ValidUtf8Size(text) < text.size()) return std::nullopt;
  return count;
}

}  // namespace

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int size)
    : texts_(size),
      is_control_(size),
      plain_masks_(kMaxPlainCharacters + 1, std::vector<uint32_t>(MaskWords(size))) {
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < size; ++token) {
    texts_[token] = tokenizer.TokenBytes(token);
    is_control_[token] = tokenizer.IsSpecial(token);
    if (is_control_[token]) {
      control_tokens_.push_back(token);
    } else if (!texts_[token].empty()) {
      tokens.push_back(token);
      max_token_bytes_ = std::max(max_token_bytes_, static_cast<int>(texts_[token].size()));
    }
  }
  std::sort(tokens.begin(), tokens.end(),
            [&](int32_t a, int32_t b) { return texts_[a] < texts_[b]; });
  trie_ = MakeTrie(tokens);

  std::vector<int32_t> others;
  for (const int32_t token : tokens) {
    const std::optional<int> length = NumPlainCharacters(texts_[token]);
    if (!length) others.push_back(token);
    if (length) plain_masks_[*length][token / 32] |= MaskBit(token);
  }
  trie_without_plain_ = MakeTrie(others);
  for (int length = 1; length <= kMaxPlainCharacters; ++length) {
    for (int i = 0; i < MaskWords(size); ++i) {
      plain_masks_[length][i] |= plain_masks_[length - 1][i];
    }
  }
}

Trie Vocabulary::MakeTrie(const std::vector<int32_t>& sorted_tokens) const {
  Trie trie;
  std::vector<size_t> path;
  const auto leave_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].end = trie.size();
  };
  std::string_view previous;
  for (const int32_t token : sorted_tokens) {
    const std::string_view text = texts_[token];
    // Short of the last byte, so that a token with another's text gets a node of its own.
    leave_to(std::mismatch(text.begin(), text.end() - 1, previous.begin(), previous.end()).first -
             text.begin());
    while (path.size() < text.size()) {
      const auto depth = static_cast<uint32_t>(path.size());
      path.push_back(trie.size());
      trie.push_back({depth, static_cast<uint8_t>(text[depth]), spare_token(), 0});
    }
    trie.back().token = token;
    previous = text;
  }
  leave_to(0);
  return trie;
}

int32_t Vocabulary::spare_token() const { return 32 * MaskWords(size()); }

std::optional<int32_t> Vocabulary::FindControl(std::string_view spelling) const {
  for (const int32_t token : control_tokens_) {
    if (texts_[token] == spelling) return token;
  }
  return std::nullopt;
}

const std::vector<uint32_t>& Vocabulary::PlainMask(int max_characters) const {
  return plain_masks_[std::min(max_characters, kMaxPlainCharacters)];
}

}  // namespace nibble::grammar
