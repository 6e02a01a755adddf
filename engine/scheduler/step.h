// One step: which positions of which sequences it runs, and the plans that tell a back end so.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/backend/step_plan.h"
#include "engine/scheduler/adapter_slots.h"
#include "engine/scheduler/sequence.h"

namespace nibble {

// One sequence's share of a step: positions [begin, end), then a row for each draft.
struct StepPart {
  SequencePtr sequence;
  int begin = 0;
  int end = 0;
  std::vector<int32_t> drafts;
  int logits_begin = 0;    // The rows from this position on have logits. Set by MakeStep.
  bool postponed = false;  // Its last row had no mask in time, and will be run again.

  int num_keys() const { return end + static_cast<int>(drafts.size()); }
  int num_rows() const { return num_keys() - begin; }
  int num_logit_rows() const { return num_keys() - logits_begin; }
  // Whether its last row draws a token under a grammar.
  bool needs_mask() const {
    return sequence->guide && !sequence->finished && !postponed && logits_begin < end &&
           end >= sequence->prompt_length();
  }
};

struct Step {
  std::vector<StepPart> parts;  // In the order of plan.chunks.
  StepPlan plan;
  std::vector<AdapterLoad> loads;  // They come before the plan.
  // How many drafts are accepted decides the next step's positions, so that step must wait.
  bool speculates = false;

  bool empty() const { return parts.empty(); }
};

// Lays out parts whose pages are in place, and moves their sequences' counts past them.
Step MakeStep(std::vector<StepPart> parts, const KvCache& cache);

// The step before must have been committed, since penalties depend on its tokens, and the masks
// must have been settled.
SamplePlan MakeSamplePlan(const Step& step);

}  // namespace nibble
