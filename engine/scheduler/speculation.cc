#include "engine/scheduler/speculation.h"

#include <algorithm>

namespace nibble {
namespace {

// However cheap a row is predicted to be, a guess less likely than this is not tried.
constexpr double kMinDraftChance = 0.25;
// The share of a step that a device loses by speculating at all: it waits while the host plans the
// next step, and its attention takes a slower path.
constexpr double kLostOverlap = 0.25;

}  // namespace

void AddDrafts(std::span<StepPart> parts, const BackendInfo& backend) {
  const StepCost& cost = backend.cost;
  if (parts.empty() || cost.seconds_per_step <= 0) return;
  const int num_parts = static_cast<int>(parts.size());
  const double row_seconds = cost.seconds_per_token + cost.seconds_per_logit_row;
  // An accepted draft saves a plain token's share of a step, which shrinks as the batch grows.
  const double token_seconds = cost.seconds_per_step / num_parts + row_seconds;
  int spare_rows = std::min(backend.max_step_tokens, backend.max_logit_rows) - num_parts;
  double tokens_gained = 0;
  for (StepPart& part : parts) {
    const Sequence& sequence = *part.sequence;
    const double pair_seconds = part.end * cost.seconds_per_pair;
    const double row_cost = (row_seconds + pair_seconds) / (token_seconds + pair_seconds);
    const int room =
        std::min({backend.max_draft_tokens, spare_rows, sequence.max_length - 1 - part.end});
    // A pending token is guessed too, to reach the tokens after it, but it has its row already.
    const int skipped = sequence.has_pending_token() ? 1 : 0;
    const std::vector<Guess> guesses = sequence.drafter->Propose(
        sequence.tokens, skipped + room, static_cast<float>(std::max(row_cost, kMinDraftChance)));
    for (size_t i = skipped; i < guesses.size(); ++i) {
      part.drafts.push_back(guesses[i].token);
      tokens_gained += guesses[i].chance - row_cost;
      --spare_rows;
    }
  }
  if (backend.overlaps_host && tokens_gained < kLostOverlap * num_parts) {
    for (StepPart& part : parts) part.drafts.clear();
  }
}

}  // namespace nibble
