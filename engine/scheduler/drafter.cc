#include "engine/scheduler/drafter.h"

#include <algorithm>
#include <bit>

namespace nibble {
namespace {

// The index is sized for this much output; beyond it, new entries push out more of the old.
constexpr size_t kIndexedOutputTokens = 4096;
// A hit rate starts out worth a few guesses, so it soon learns a text. It comes to be worth more,
// so that one edit in a long copy hardly shortens the drafts that follow.
constexpr int kFirstWeight = 3;
constexpr int kMostWeight = 24;
// Until the text has shown otherwise, the shortest match misses this often, and each further token
// of a match multiplies that by as much.
constexpr float kFirstMissRate = 0.75F;

}  // namespace

Drafter::Drafter(std::span<const int32_t> prompt, int max_length)
    : followers_(
          std::bit_ceil(4 * std::min<size_t>(max_length, prompt.size() + kIndexedOutputTokens))) {
  float miss_rate = 1;
  for (int length = kMinMatch; length <= kMaxMatch; ++length) {
    miss_rate *= kFirstMissRate;
    hit_rates_[length] = {1 - miss_rate, kFirstWeight};
  }
  for (size_t end = kMinMatch; end < prompt.size(); ++end) {
    Slot(prompt.first(end)) = static_cast<int32_t>(end);
  }
  FindMatch(prompt);
}

int32_t& Drafter::Slot(std::span<const int32_t> text) {
  uint64_t hash = 0;
  for (const int32_t token : text.last(kMinMatch)) hash = (hash + token) * 0x9E3779B97F4A7C15;
  return followers_[(hash >> 32) & (followers_.size() - 1)];
}

// Indexes the text's end and, unless a match is being followed, looks for one.
void Drafter::FindMatch(std::span<const int32_t> text) {
  const int end = static_cast<int>(text.size());
  if (end < kMinMatch) return;
  int32_t& slot = Slot(text);
  if (match_length_ == 0) {
    source_ = slot;
    const int limit = std::min(source_, kMaxMatch);
    int length = 0;
    while (length < limit && text[source_ - 1 - length] == text[end - 1 - length]) ++length;
    if (length >= kMinMatch) match_length_ = length;
  }
  slot = end;
}

void Drafter::Advance(std::span<const int32_t> text) {
  if (match_length_ > 0) {
    const bool hit = text[source_++] == text.back();
    auto& [rate, weight] = hit_rates_[match_length_];
    weight = std::min(weight + 1, kMostWeight);
    rate += (static_cast<float>(hit) - rate) / static_cast<float>(weight);
    match_length_ = hit ? std::min(match_length_ + 1, kMaxMatch) : 0;
  }
  FindMatch(text);
}

std::vector<Guess> Drafter::Propose(std::span<const int32_t> text, int max_tokens,
                                    float min_chance) const {
  std::vector<Guess> guesses;
  if (match_length_ == 0) return guesses;
  // A match that runs into the text's end is a cycle.
  const std::span<const int32_t> cycle = text.subspan(source_);
  float chance = 1;
  for (int i = 0; i < max_tokens; ++i) {
    chance *= hit_rates_[std::min(match_length_ + i, kMaxMatch)].rate;
    if (chance < min_chance) break;
    guesses.push_back({cycle[i % cycle.size()], chance});
  }
  return guesses;
}

}  // namespace nibble
