// The adapters that steps may use, and which rows of the step in progress use which.
#pragma once

#include <span>
#include <vector>

#include "engine/backend/backend.h"
#include "engine/backend/cpu/adapter_layout.h"
#include "kernels/cpu/memory.h"

namespace nibble::cpu {

class AdapterSlots {
 public:
  AdapterSlots(const Context& context, const Program& program, const BackendInfo& limits);

  // Of one slot. It becomes resident as far as adapters fill it.
  static size_t SlotFloats(std::span<const LoraSite> sites, int max_rank);

  void Load(int slot, const Adapter& adapter);

  void BeginStep(const StepPlan& plan);
  // Follows the step in dropping all other rows.
  void KeepRows(std::span<const int32_t> rows);
  bool in_use() const { return !runs_.empty(); }

  // A stage collects the terms of its operations, and then has them projected all at once.
  void BeginStage();
  std::span<const LowRankTerm> AddTerms(int op);
  void ProjectDown(const float* in) const { cpu::ProjectDown(context_, terms_, in); }

 private:
  struct Slot {
    AdapterLayout layout;
    MappedArray<float> values;
  };

  // Consecutive rows with one adapter.
  struct Run {
    int slot;
    int first_row;
    int num_rows;
  };

  void FindRuns();

  const Context context_;
  const std::vector<LoraSite> sites_;
  const int max_rank_;
  std::vector<Slot> slots_;
  MappedArray<float> hidden_;

  std::vector<int32_t> row_slots_;  // Empty when no row has one.
  std::vector<Run> runs_;
  std::vector<LowRankTerm> terms_;  // Never grows past its capacity, so spans of it stay valid.
  size_t hidden_used_ = 0;
};

}  // namespace nibble::cpu
