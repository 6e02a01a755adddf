// Rewrites text into the form that the vocabulary was trained on, keeping track of where chosen
// parts of it end up.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/byte_range.h"
#include "engine/text/tokenizer/spec.h"

namespace nibble {

class TextRewriter;

class Normalizer {
 public:
  explicit Normalizer(const std::vector<NormalizerRule>& rules);

  // `ranges`, ascending parts of `text`, become the same parts of the result. A range that ends
  // inside something rewritten grows to cover all of it.
  std::string Apply(std::string_view text, std::span<ByteRange> ranges = {}) const;

 private:
  std::vector<std::function<void(TextRewriter&)>> steps_;
};

}  // namespace nibble
