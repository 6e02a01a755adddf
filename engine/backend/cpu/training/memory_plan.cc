#include "engine/backend/cpu/training/memory_plan.h"

#include <algorithm>
#include <utility>

namespace nibble::cpu {
namespace {

// How long a buffer must last.
enum class Lifetime { kUntilOverwritten, kLayer, kPass };

int RankOfStep(const TapeStep& step, const AdapterLayout& adapter) {
  const auto* linear = std::get_if<LinearStep>(&step.op);
  return linear != nullptr ? adapter.RankOf(linear->linear.op) : 0;
}

bool ReadsInputsBackward(const TapeStep& step, const AdapterLayout& adapter) {
  return std::holds_alternative<NormStep>(step.op) || std::holds_alternative<GatedStep>(step.op) ||
         std::holds_alternative<AttentionStep>(step.op) || RankOfStep(step, adapter) > 0;
}

std::vector<Lifetime> Lifetimes(const Tape& tape, const AdapterLayout& adapter, int first_adapted,
                                bool recomputes) {
  std::vector<Lifetime> lifetimes(tape.steps.size(), Lifetime::kUntilOverwritten);
  const auto extend = [&](BufferId buffer, Lifetime least) {
    lifetimes[buffer] = std::max(lifetimes[buffer], recomputes ? least : Lifetime::kPass);
  };
  for (size_t layer = 0; layer + 1 < tape.layer_starts.size(); ++layer) {
    for (int i = tape.layer_starts[layer]; i < tape.layer_starts[layer + 1]; ++i) {
      const TapeStep& step = tape.steps[i];
      // It repeats rows, so it cannot work in place.
      if (std::holds_alternative<SelectStep>(step.op)) extend(i, Lifetime::kLayer);
      for (const BufferId in : step.in) {
        if (i >= first_adapted && ReadsInputsBackward(step, adapter)) extend(in, Lifetime::kLayer);
        if (recomputes && in < tape.layer_starts[layer]) extend(in, Lifetime::kPass);
      }
    }
  }
  return lifetimes;
}

}  // namespace

MemoryPlan::MemoryPlan(const Tape& tape, const AdapterLayout& adapter, bool recomputes)
    : recomputes(recomputes) {
  const int num_steps = static_cast<int>(tape.steps.size());
  while (first_adapted < num_steps && RankOfStep(tape.steps[first_adapted], adapter) == 0) {
    ++first_adapted;
  }
  const auto take = [this](size_t width) { return std::exchange(row_floats, row_floats + width); };
  for (const int width : tape.value_widths) {
    scratch.push_back(take(width));
    gradients.push_back(take(width));
  }
  for (const RotaryTable& table : tape.rotary_tables) {
    turns.push_back(take(2 * table.frequencies.size()));
  }

  const std::vector<Lifetime> lifetimes = Lifetimes(tape, adapter, first_adapted, recomputes);
  for (int i = 0; i < num_steps; ++i) {
    const TapeStep& step = tape.steps[i];
    max_rank = std::max(max_rank, RankOfStep(step, adapter));
    hidden.push_back(take(RankOfStep(step, adapter)));
    const size_t reused = step.value == kNoValue ? 0 : scratch[step.value];
    buffers.push_back(lifetimes[i] == Lifetime::kPass ? take(tape.Width(i)) : reused);
  }
  const size_t layer_area = row_floats;
  for (size_t layer = 0; layer + 1 < tape.layer_starts.size(); ++layer) {
    size_t next = layer_area;
    rerun_ends.push_back(tape.layer_starts[layer]);
    for (int i = tape.layer_starts[layer]; i < tape.layer_starts[layer + 1]; ++i) {
      if (lifetimes[i] != Lifetime::kLayer) continue;
      buffers[i] = std::exchange(next, next + tape.Width(i));
      rerun_ends.back() = i + 1;
    }
    row_floats = std::max(row_floats, next);
  }
  // The last layer's buffers are still there.
  rerun_ends.back() = tape.layer_starts[rerun_ends.size() - 1];
}

}  // namespace nibble::cpu
