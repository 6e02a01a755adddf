// Drives a back end with a scheduler's steps, keeping a device that runs ahead of the host busy.
#pragma once

#include <optional>

#include "engine/backend/backend.h"
#include "engine/mask_pool.h"
#include "engine/scheduler/scheduler.h"
#include "engine/scheduler/step.h"

namespace nibble {

class StepRunner {
 public:
  StepRunner(Scheduler& scheduler, Backend& backend) : scheduler_(scheduler), backend_(backend) {}

  // Runs the scheduler's next step, which may be empty, and commits the one before. The step itself
  // is left in flight when the one after it can be planned without its results.
  void Run(Step step);

  bool idle() const {
    return !in_flight_ && scheduler_.num_running() == 0 && scheduler_.num_waiting() == 0;
  }

 private:
  void StartMasks(const Step& step);
  void AwaitMasks(Step& step);
  void Collect();

  Scheduler& scheduler_;
  Backend& backend_;
  MaskPool masks_;
  std::optional<Step> in_flight_;
};

}  // namespace nibble
