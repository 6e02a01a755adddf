// A model's tokens, arranged for making masks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {
class Tokenizer;
}

namespace nibble::grammar {

// A trie of tokens in the order of a walk, which reads it from front to back.
struct TrieNode {
  uint32_t depth : 24;  // The bytes before this one.
  uint32_t byte : 8;
  int32_t token;  // That ends here, or else Vocabulary::spare_token().
  uint32_t end;   // Of the nodes below it.
};
using Trie = std::vector<TrieNode>;

class Vocabulary {
 public:
  Vocabulary(const Tokenizer& tokenizer, int size);

  int size() const { return static_cast<int>(texts_.size()); }
  int32_t spare_token() const;  // The first bit after a mask's last word.
  int max_token_bytes() const { return max_token_bytes_; }
  const std::string& text(int32_t token) const { return texts_[token]; }
  bool is_control(int32_t token) const { return is_control_[token]; }
  const std::vector<int32_t>& control_tokens() const { return control_tokens_; }
  std::optional<int32_t> FindControl(std::string_view spelling) const;

  // Of all but control tokens.
  const Trie& trie() const { return trie_; }

  // Nearly all tokens are plain: whole characters that a JSON string holds without an escape.
  // Inside a free string only their lengths matter, and only the others need a walk.
  const std::vector<uint32_t>& PlainMask(int max_characters) const;
  const Trie& trie_without_plain() const { return trie_without_plain_; }

 private:
  Trie MakeTrie(const std::vector<int32_t>& sorted_tokens) const;

  std::vector<std::string> texts_;
  std::vector<bool> is_control_;
  std::vector<int32_t> control_tokens_;
  int max_token_bytes_ = 0;
  Trie trie_;
  Trie trie_without_plain_;
  std::vector<std::vector<uint32_t>> plain_masks_;  // By the most characters allowed.
};

}  // namespace nibble::grammar
