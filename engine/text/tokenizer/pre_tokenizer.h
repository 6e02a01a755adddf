// Splits normalized text into words, the pieces that no token crosses. Each piece runs through all
// the rules before the next is cut, so no list of pieces is ever built.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/pattern.h"
#include "engine/text/tokenizer/spec.h"

namespace nibble {

class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const std::vector<PreTokenizerRule>& rules);

  // Passes the words of `text` to `sink`, in order. `is_first` says that nothing precedes `text`.
  void Split(std::string_view text, bool is_first, const WordSink& sink) const;

 private:
  struct Splitter {
    SplitRule rule;
    CompiledPattern pattern;
  };

  void RunFrom(size_t step, std::string_view piece, bool is_first, const WordSink& sink) const;

  std::vector<std::variant<Normalizer, PrefixRule, Splitter>> steps_;
};

}  // namespace nibble
