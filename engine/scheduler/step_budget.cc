#include "engine/scheduler/step_budget.h"

#include <algorithm>
#include <limits>

namespace nibble {

StepBudget::StepBudget(const SchedulerConfig& config, int num_decoding)
    : config_(config),
      rows_(config.backend.max_step_tokens - num_decoding),
      logit_rows_(config.backend.max_logit_rows - num_decoding),
      seconds_(num_decoding > 0 && config.backend.cost.budget_seconds > 0
                   ? config.backend.cost.budget_seconds
                   : std::numeric_limits<double>::infinity()) {}

double StepBudget::PrefillSeconds(int begin, int num_rows) const {
  const double mean_position = begin + num_rows / 2.0;
  double keys_seen = 0;  // By the mean row, in the group that sees most.
  for (const int window : config_.cache_windows) {
    keys_seen =
        std::max(keys_seen, window > 0 ? std::min<double>(window, mean_position) : mean_position);
  }
  const StepCost& cost = config_.backend.cost;
  return num_rows * (cost.seconds_per_token + keys_seen * cost.seconds_per_pair);
}

int StepBudget::TakePrefill(const Sequence& sequence) {
  if (exhausted()) return 0;
  const int begin = sequence.num_computed;
  const int rows_without_logits = sequence.next_logits - begin;
  const int most = std::min({sequence.num_runnable(), rows_, rows_without_logits + logit_rows_});
  int rows = 1;
  for (int too_many = most + 1; rows + 1 < too_many;) {
    const int middle = (rows + too_many) / 2;
    (PrefillSeconds(begin, middle) <= seconds_ ? rows : too_many) = middle;
  }
  rows_ -= rows;
  logit_rows_ -= std::max(0, rows - rows_without_logits);
  // What a cut prompt leaves over is not for a later one: admission counts on prompts being read
  // one after another.
  seconds_ = rows < most ? 0 : seconds_ - PrefillSeconds(begin, rows);
  return rows;
}

}  // namespace nibble
