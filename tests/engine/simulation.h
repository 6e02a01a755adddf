// The scheduler and the fake back end on one thread, a step at a time, with the pages audited after
// every step.
#pragma once

#include <vector>

#include "engine/scheduler/scheduler.h"
#include "engine/step_runner.h"
#include "tests/engine/fake_backend.h"

namespace nibble::test {

// A request for `length` tokens that begin with `first`, and do not repeat for a long while.
Request MakeRequest(int length, int max_tokens, int first = 0);

class Simulation {
 public:
  explicit Simulation(const SchedulerConfig& config);

  int Add(const Request& request);  // Returns the request's number.
  void Cancel(int number);
  void RunStep();
  void RunAll();

  // Each request has what it would have had alone, or the start of that if it was cancelled.
  void ExpectPlainResults() const;

  const Outcome& outcome(int number) const { return outcomes_[number]; }
  const Sequence& sequence(int number) const { return *sequences_[number]; }
  const EngineCounters& counters() const { return scheduler_.counters(); }
  const KvCache& cache() const { return scheduler_.cache(); }
  FakeBackend& backend() { return backend_; }
  int num_rows() const { return num_rows_; }  // That all steps have run.

 private:
  void AuditPages() const;

  SchedulerConfig config_;
  FakeBackend backend_;
  Scheduler scheduler_;
  StepRunner runner_;
  std::vector<SequencePtr> sequences_;
  std::vector<Outcome> outcomes_;
  int num_rows_ = 0;
};

}  // namespace nibble::test
