// What is left of one step: rows, rows of logits and, while streams decode, predicted time.
#pragma once

#include "engine/scheduler/config.h"
#include "engine/scheduler/sequence.h"

namespace nibble {

class StepBudget {
 public:
  // Sets aside a row for each decoding sequence.
  StepBudget(const SchedulerConfig& config, int num_decoding);

  // Spends on the next chunk of a prompt, and returns its rows: at least one, unless exhausted.
  int TakePrefill(const Sequence& sequence);

  bool exhausted() const { return rows_ == 0 || logit_rows_ == 0 || seconds_ <= 0; }

 private:
  double PrefillSeconds(int begin, int num_rows) const;

  const SchedulerConfig& config_;
  int rows_;
  int logit_rows_;
  double seconds_;
};

}  // namespace nibble
