// Turns a run's steps into its job's progress and metrics events: one event a step, even for a step
// that is run again after a crash.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/training/train.h"
#include "server/tuning/records.h"
#include "server/tuning/workshop.h"

namespace nibble::tuning {

class StepLog {
 public:
  StepLog(const Workshop& workshop, const JobRecord& job);

  // Fast steps are written several at a time, since training waits while the disk is flushed.
  void Add(const StepReport& report);
  // Must come before the trainer is saved, or a crash would leave steps that never get an event.
  void Flush();

 private:
  using Clock = std::chrono::steady_clock;

  const Workshop& workshop_;
  const std::string job_;
  const int recorded_before_;  // The last step that an earlier run has written.
  StepReport last_;
  int num_steps_run_ = 0;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_time_ = start_;
  Clock::time_point next_flush_ = start_;
  std::vector<EventRecord> pending_;
};

}  // namespace nibble::tuning
