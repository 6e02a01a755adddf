#include "engine/step_runner.h"

#include <utility>

namespace nibble {

void StepRunner::Run(Step step) {
  if (!step.empty()) backend_.Forward(step.plan);
  if (in_flight_) Collect();
  if (step.empty()) return;
  backend_.Sample(MakeSamplePlan(step));
  in_flight_ = std::move(step);
  if (in_flight_->speculates || !backend_.info().overlaps_host) Collect();
}

void StepRunner::Collect() {
  scheduler_.Commit(*in_flight_, backend_.Collect());
  in_flight_.reset();
}

}  // namespace nibble
