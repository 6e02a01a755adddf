#include "server/bench/trace.h"

#include <utility>

namespace nibble::bench {

void Trace::Record(double time, bool has_text, const std::optional<TokenUsage>& reported) {
  const int64_t before = chunks.empty() ? 0 : chunks.back().tokens_so_far;
  const bool counted = reported && reported->output > 0;
  if (counted || (reported && !has_text)) usage = reported;
  if (has_text && !counted) chunks_counted = false;
  if (!chunks_counted) {
    if (has_text) chunks.push_back({time, before + 1});
  } else if (counted && reported->output > before) {
    chunks.push_back({time, reported->output});
  }
}

void Trace::End(double time, std::string failure) {
  ended = time;
  outcome = failure.empty() ? Outcome::kCompleted : Outcome::kFailed;
  error = std::move(failure);
}

int64_t Trace::OutputTokens() const {
  if (usage && usage->output > 0) return usage->output;
  return chunks.empty() ? 0 : chunks.back().tokens_so_far;
}

}  // namespace nibble::bench
