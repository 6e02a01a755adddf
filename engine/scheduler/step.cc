#include "engine/scheduler/step.h"

#include <algorithm>
#include <utility>

namespace nibble {
namespace {

void AddChunk(const StepPart& part, const KvCache& cache, StepPlan& plan) {
  const Sequence& sequence = *part.sequence;
  plan.chunks.push_back({.first_row = static_cast<int32_t>(plan.tokens.size()),
                         .num_rows = part.num_rows(),
                         .num_keys = part.num_keys(),
                         .first_table_entry = static_cast<int32_t>(plan.page_tables[0].size())});
  for (int position = part.begin; position < part.end; ++position) {
    plan.tokens.push_back(position < sequence.num_known() ? sequence.tokens[position]
                                                          : PendingToken(sequence.pending_row));
  }
  plan.tokens.insert(plan.tokens.end(), part.drafts.begin(), part.drafts.end());
  const auto end_row = static_cast<int32_t>(plan.tokens.size());
  for (int32_t row = end_row - part.num_logit_rows(); row < end_row; ++row) {
    plan.logit_rows.push_back(row);
  }
  for (size_t g = 0; g < plan.page_tables.size(); ++g) {
    const auto table = sequence.pages.by_group[g].begin();
    plan.page_tables[g].insert(plan.page_tables[g].end(), table,
                               table + cache.PagesFor(part.num_keys()));
  }
}

}  // namespace

Step MakeStep(std::vector<StepPart> parts, const KvCache& cache) {
  Step step{.parts = std::move(parts)};
  std::stable_partition(step.parts.begin(), step.parts.end(),
                        [](const StepPart& part) { return part.num_rows() == 1; });
  step.plan.page_tables.resize(cache.groups().size());
  const bool adapts = std::any_of(step.parts.begin(), step.parts.end(), [](const StepPart& part) {
    return part.sequence->adapter_slot != kNoAdapter;
  });
  for (StepPart& part : step.parts) {
    Sequence& sequence = *part.sequence;
    part.logits_begin = std::min(sequence.next_logits, part.end);
    AddChunk(part, cache, step.plan);
    if (adapts) step.plan.adapters.push_back(sequence.adapter_slot);
    sequence.num_computed = part.end;  // Drafts count once they are accepted.
    sequence.next_logits = std::max(sequence.next_logits, part.end);
    sequence.pending_row = static_cast<int>(step.plan.logit_rows.size()) - 1;
    step.speculates |= !part.drafts.empty();
  }
  return step;
}

SamplePlan MakeSamplePlan(const Step& step) {
  SamplePlan plan;
  plan.rows.reserve(step.plan.logit_rows.size());
  size_t num_mask_words = 0;
  for (const StepPart& part : step.parts) {
    if (part.needs_mask()) num_mask_words += part.sequence->guide->mask().words.size();
  }
  plan.masks.reserve(num_mask_words);
  for (const StepPart& part : step.parts) {
    Sequence& sequence = *part.sequence;
    for (int position = part.logits_begin; position < part.end; ++position) {
      if (position + 1 < sequence.prompt_length()) {
        plan.rows.push_back({.forced_token = sequence.tokens[position + 1],
                             .num_top_logprobs = sequence.request.num_prompt_top_logprobs});
      } else if (part.needs_mask()) {
        sequence.sampler.AddMaskedRow(sequence.guide->mask(), plan);
      } else {
        sequence.sampler.AddRows(part.drafts, plan);
      }
    }
  }
  return plan;
}

}  // namespace nibble
