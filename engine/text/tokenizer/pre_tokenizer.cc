#include "engine/text/tokenizer/pre_tokenizer.h"

#include <string>

namespace nibble {
namespace {

// Whether two neighbouring stretches, each a match or not, belong to one piece.
bool StretchesJoin(SplitRule::Behavior behavior, bool left_matches, bool right_matches) {
  switch (behavior) {
    case SplitRule::Behavior::kContiguous:
      return left_matches == right_matches;
    case SplitRule::Behavior::kMergedWithPrevious:
      return !left_matches && right_matches;
    case SplitRule::Behavior::kMergedWithNext:
      return left_matches && !right_matches;
    default:
      return false;
  }
}

// Calls `emit` with the range of each piece; some may be empty.
template <typename Emit>
void ForEachPiece(const SplitRule& rule, const CompiledPattern& pattern, std::string_view text,
                  const Emit& emit) {
  ByteRange piece;
  bool last_matches = false;
  const auto advance_to = [&](size_t end, bool matches) {
    if (end == piece.end) return;
    if (!StretchesJoin(rule.behavior, last_matches, matches)) {
      emit(piece);
      piece.begin = piece.end;
    }
    piece.end = end;
    if (matches && rule.behavior == SplitRule::Behavior::kRemoved) piece.begin = end;
    last_matches = matches;
  };
  while (const auto match = pattern.Find(text, piece.end)) {
    advance_to(match->begin, rule.invert);
    advance_to(match->end, !rule.invert);
  }
  advance_to(text.size(), rule.invert);
  emit(piece);
}

bool NeedsPrefix(const PrefixRule& rule, std::string_view piece, bool is_first) {
  return (is_first || !rule.first_piece_only) &&
         !(rule.unless_present && piece.starts_with(rule.prefix));
}

}  // namespace

PreTokenizer::PreTokenizer(const std::vector<PreTokenizerRule>& rules) {
  for (const PreTokenizerRule& rule : rules) {
    if (const auto* split = std::get_if<SplitRule>(&rule)) {
      steps_.emplace_back(Splitter{*split, CompiledPattern(split->pattern)});
    } else if (const auto* prefix = std::get_if<PrefixRule>(&rule)) {
      steps_.emplace_back(*prefix);
    } else {
      steps_.emplace_back(Normalizer({std::get<ReplaceRule>(rule)}));
    }
  }
}

void PreTokenizer::Split(std::string_view text, bool is_first, const WordSink& sink) const {
  RunFrom(0, text, is_first, sink);
}

void PreTokenizer::RunFrom(size_t step, std::string_view piece, bool is_first,
                           const WordSink& sink) const {
  if (piece.empty()) return;
  if (step == steps_.size()) {
    sink(piece);
  } else if (const auto* splitter = std::get_if<Splitter>(&steps_[step])) {
    ForEachPiece(splitter->rule, splitter->pattern, piece, [&](ByteRange part) {
      RunFrom(step + 1, piece.substr(part.begin, part.end - part.begin),
              is_first && part.begin == 0, sink);
    });
  } else if (const auto* rule = std::get_if<PrefixRule>(&steps_[step])) {
    std::string prefixed = NeedsPrefix(*rule, piece, is_first) ? rule->prefix : std::string();
    RunFrom(step + 1, prefixed.append(piece), is_first, sink);
  } else {
    RunFrom(step + 1, std::get<Normalizer>(steps_[step]).Apply(piece), is_first, sink);
  }
}

}  // namespace nibble
