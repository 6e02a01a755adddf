#include "engine/text/tokenizer/normalizer.h"

#include <algorithm>
#include <utility>

#include "engine/text/tokenizer/pattern.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {

// Copies a text with replacements, which are made from left to right, and moves ranges to match.
class TextRewriter {
 public:
  TextRewriter(std::string_view input, std::span<ByteRange> ranges)
      : input_(input), ranges_(ranges) {}

  std::string_view input() const { return input_; }

  void Replace(ByteRange part, std::string_view replacement) {
    output_ += input_.substr(copied_, part.begin - copied_);
    const size_t begin = output_.size();
    output_ += replacement;
    for (; moved_ < 2 * ranges_.size() && Bound(moved_) < part.end; ++moved_) {
      size_t& bound = Bound(moved_);
      if (bound <= part.begin) {
        bound = begin - (part.begin - bound);
      } else {
        bound = moved_ % 2 == 0 ? begin : output_.size();
      }
    }
    copied_ = part.end;
  }

  std::string Finish() && {
    for (; moved_ < 2 * ranges_.size(); ++moved_) {
      Bound(moved_) = output_.size() + (Bound(moved_) - copied_);
    }
    output_ += input_.substr(copied_);
    return std::move(output_);
  }

 private:
  // The ranges' begins and ends, as one ascending list.
  size_t& Bound(size_t i) { return i % 2 == 0 ? ranges_[i / 2].begin : ranges_[i / 2].end; }

  std::string_view input_;
  std::span<ByteRange> ranges_;
  std::string output_;
  size_t copied_ = 0;
  size_t moved_ = 0;
};

namespace {

using NormalizerStep = std::function<void(TextRewriter&)>;

NormalizerStep MakeNormalizerStep(const ReplaceRule& rule) {
  return [rule, pattern = CompiledPattern(rule.pattern)](TextRewriter& text) {
    size_t from = 0;
    while (const auto match = pattern.Find(text.input(), from)) {
      text.Replace(*match, rule.replacement);
      from = match->end;
    }
  };
}

NormalizerStep MakeNormalizerStep(const PrefixRule& rule) {
  return [rule](TextRewriter& text) {
    if (!text.input().empty()) text.Replace({0, 0}, rule.prefix);
  };
}

// ASCII is in every normal form and joins nothing before it, so only runs of other characters are
// looked at, each with the character that precedes it.
NormalizerStep MakeNormalizerStep(const UnicodeFormRule& rule) {
  return [rule](TextRewriter& text) {
    const std::string_view input = text.input();
    const auto is_ascii = [](char byte) { return (byte & 0x80) == 0; };
    for (size_t end = 0; end < input.size();) {
      size_t begin = std::find_if_not(input.begin() + end, input.end(), is_ascii) - input.begin();
      end = std::find_if(input.begin() + begin, input.end(), is_ascii) - input.begin();
      if (begin > 0) --begin;
      const std::string_view run = input.substr(begin, end - begin);
      const std::string normal = ToNormalForm(run, rule.composed, rule.compatibility);
      if (normal != run) text.Replace({begin, end}, normal);
    }
  };
}

}  // namespace

Normalizer::Normalizer(const std::vector<NormalizerRule>& rules) {
  for (const NormalizerRule& rule : rules) {
    steps_.push_back(std::visit([](const auto& kind) { return MakeNormalizerStep(kind); }, rule));
  }
}

std::string Normalizer::Apply(std::string_view text, std::span<ByteRange> ranges) const {
  std::string result(text);
  for (const NormalizerStep& step : steps_) {
    TextRewriter rewriter(result, ranges);
    step(rewriter);
    result = std::move(rewriter).Finish();
  }
  return result;
}

}  // namespace nibble
