#include "engine/backend/cpu/adapter_slots.h"

#include <algorithm>

#include "engine/base/error.h"

namespace nibble::cpu {

AdapterSlots::AdapterSlots(const Context& context, const Program& program,
                           const BackendInfo& limits)
    : context_(context),
      sites_(LoraSites(program)),
      max_rank_(limits.max_adapter_rank),
      slots_(limits.max_adapters) {
  if (slots_.empty()) return;
  for (Slot& slot : slots_) slot.values = MapArray<float>(SlotFloats(sites_, max_rank_));
  // No two operations of a stage write one value.
  const size_t max_uses = program.value_widths.size() * limits.max_step_tokens;
  hidden_ = MapArray<float>(max_uses * max_rank_);
  terms_.reserve(max_uses);
  runs_.reserve(limits.max_step_tokens);
  row_slots_.reserve(limits.max_step_tokens);
}

size_t AdapterSlots::SlotFloats(std::span<const LoraSite> sites, int max_rank) {
  size_t floats_per_rank = 0;
  for (const LoraSite& site : sites) floats_per_rank += site.rows + site.cols;
  return floats_per_rank * max_rank;
}

void AdapterSlots::Load(int slot, const Adapter& adapter) {
  if (slot < 0 || slot >= std::ssize(slots_) || LargestRank(adapter) > max_rank_) {
    throw Error(ErrorKind::kInternal, "the back end made no room for this adapter");
  }
  slots_[slot].layout = AdapterLayout(sites_, adapter);
  slots_[slot].layout.Import(adapter.values.data(), slots_[slot].values.get());
}

void AdapterSlots::BeginStep(const StepPlan& plan) {
  row_slots_.clear();
  for (size_t i = 0; i < plan.adapters.size(); ++i) {
    if (plan.adapters[i] < kNoAdapter || plan.adapters[i] >= std::ssize(slots_)) {
      throw Error(ErrorKind::kInternal, "a step names an adapter's slot that does not exist");
    }
    row_slots_.insert(row_slots_.end(), plan.chunks[i].num_rows, plan.adapters[i]);
  }
  FindRuns();
}

void AdapterSlots::KeepRows(std::span<const int32_t> rows) {
  if (!in_use()) return;
  for (size_t i = 0; i < rows.size(); ++i) row_slots_[i] = row_slots_[rows[i]];
  row_slots_.resize(rows.size());
  FindRuns();
}

void AdapterSlots::FindRuns() {
  runs_.clear();
  for (int row = 0; row < std::ssize(row_slots_); ++row) {
    const int slot = row_slots_[row];
    if (slot == kNoAdapter) continue;
    if (row == 0 || row_slots_[row - 1] != slot) runs_.push_back({slot, row, 0});
    ++runs_.back().num_rows;
  }
}

void AdapterSlots::BeginStage() {
  terms_.clear();
  hidden_used_ = 0;
}

std::span<const LowRankTerm> AdapterSlots::AddTerms(int op) {
  const size_t first = terms_.size();
  for (const Run& run : runs_) {
    const Slot& slot = slots_[run.slot];
    const LowRankFactors factors = slot.layout.FactorsOf(op, slot.values.get());
    if (factors.rank == 0) continue;
    terms_.push_back({factors, run.first_row, run.num_rows, &hidden_[hidden_used_]});
    hidden_used_ += static_cast<size_t>(run.num_rows) * factors.rank;
  }
  return std::span(terms_).subspan(first);
}

}  // namespace nibble::cpu
