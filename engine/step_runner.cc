#include "engine/step_runner.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace nibble {

void StepRunner::Run(Step step) {
  if (step.empty() && !in_flight_ && scheduler_.num_running() > 0) {
    masks_.WaitBriefly([this] { return scheduler_.AnyLateMaskIsReady(); });
  }
  StartMasks(step);
  for (const AdapterLoad& load : step.loads) backend_.LoadAdapter(load.slot, load.adapter->weights);
  if (!step.empty()) backend_.Forward(step.plan);
  if (in_flight_) {
    Collect();
    StartMasks(step);  // For the tokens that have just arrived.
  }
  if (step.empty()) return;
  AwaitMasks(step);
  backend_.Sample(MakeSamplePlan(step));
  in_flight_ = std::move(step);
  if (in_flight_->speculates || !backend_.info().overlaps_host) Collect();
}

void StepRunner::StartMasks(const Step& step) {
  std::vector<std::shared_ptr<Guide>> guides;
  for (const StepPart& part : step.parts) {
    const std::shared_ptr<Guide>& guide = part.sequence->guide;
    if (part.needs_mask() && guide->BeginUpdate()) guides.push_back(guide);
  }
  masks_.Post(std::move(guides));
}

void StepRunner::AwaitMasks(Step& step) {
  const auto all_ready = [&] {
    return std::all_of(step.parts.begin(), step.parts.end(), [](const StepPart& part) {
      return !part.needs_mask() || part.sequence->guide->ready();
    });
  };
  if (!all_ready()) masks_.WaitBriefly(all_ready);
  scheduler_.SettleMasks(step);
}

void StepRunner::Collect() {
  scheduler_.Commit(*in_flight_, backend_.Collect());
  in_flight_.reset();
}

}  // namespace nibble
