// A tokenizer as plain data, whatever file it came from. Encoding runs its parts in the order
// given here: added tokens are cut out, and the text between them is normalized, split into words
// and merged into tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace nibble {

// A token that is found by its spelling, before the text is split.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;      // A control token.
  bool normalized = false;   // Looked for in the normalized text, by its normalized spelling.
  bool single_word = false;  // Not when a word character adjoins it.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
};

struct TextPattern {
  std::string text;
  bool is_regex = false;  // In Oniguruma's dialect, as `tokenizers` has it.
};

struct ReplaceRule {
  TextPattern pattern;
  std::string replacement;
};

struct PrefixRule {
  std::string prefix;
  bool unless_present = false;
  bool first_piece_only = false;  // Only for the piece that starts the whole text.
};

struct UnicodeFormRule {
  bool composed = true;        // NFC or NFKC.
  bool compatibility = false;  // NFKC or NFKD.
};

struct SplitRule {
  // What becomes of a match.
  enum class Behavior { kIsolated, kRemoved, kContiguous, kMergedWithPrevious, kMergedWithNext };

  TextPattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;  // The text between matches counts as the matches.
};

using NormalizerRule = std::variant<ReplaceRule, PrefixRule, UnicodeFormRule>;
using PreTokenizerRule = std::variant<ReplaceRule, PrefixRule, SplitRule>;

struct BpeSpec {
  // Two tokens that join into a third: `joined` split after `left_size` bytes.
  struct Merge {
    std::string joined;
    size_t left_size = 0;
  };

  std::vector<std::string> tokens;    // Spellings by id; empty where an id is unused.
  std::vector<Merge> merges;          // Earlier ones are applied first.
  bool byte_level = false;            // Spellings use the alphabet of byte_alphabet.h.
  bool byte_fallback = false;         // An unknown character becomes tokens spelt <0xNN>.
  bool ignore_merges = false;         // A word that is a token is taken whole.
  bool fuse_unknown = false;          // A run of unknown characters is one unknown token.
  std::optional<int32_t> unknown_id;  // Without one, unknown characters are dropped.
};

// How a spelling becomes bytes.
struct DecoderSpec {
  bool byte_level = false;
  bool byte_fallback = false;
  std::string space_mark;  // What stands for a space, if anything does.
  bool strip_leading_space = false;
};

struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  std::vector<NormalizerRule> normalizer;
  std::vector<PreTokenizerRule> pre_tokenizer;
  BpeSpec bpe;
  std::vector<int32_t> leading_ids;  // Put around a text when special tokens are asked for.
  std::vector<int32_t> trailing_ids;
  DecoderSpec decoder;
  std::optional<int32_t> bos_id;
  std::optional<int32_t> eos_id;
};

}  // namespace nibble
