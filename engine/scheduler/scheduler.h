// Decides which tokens run in each step, and what its results mean for each request. It knows no
// device, clock or thread.
//
// Every step is committed, in order. One more step may be planned before that, unless the
// uncommitted one speculates.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/kv_cache.h"
#include "engine/request.h"
#include "engine/scheduler/adapter_slots.h"
#include "engine/scheduler/config.h"
#include "engine/scheduler/sequence.h"
#include "engine/scheduler/step.h"
#include "engine/scheduler/step_budget.h"
#include "engine/stats.h"

namespace nibble {

struct SequenceEvent {
  SequencePtr sequence;
  RequestEvent event;
};

class Scheduler {
 public:
  explicit Scheduler(SchedulerConfig config);

  void Add(SequencePtr sequence);
  // Ends the chosen sequences, whatever their state. A step in flight drops their results.
  void EndIf(const std::function<bool(const Sequence&)>& chosen, FinishReason reason,
             const std::optional<Error>& error = std::nullopt);

  // Empty when nothing can run before the step in flight is committed or a mask is ready, or
  // nothing is left.
  Step Next();
  // Comes before the step is sampled. A sequence whose mask is not ready gives up its row, so that
  // the others need not wait, and one whose grammar has failed is ended.
  void SettleMasks(Step& step);
  void Commit(const Step& step, std::span<const SampleResult> results);

  // What has happened since the last call.
  std::vector<SequenceEvent> TakeEvents();

  bool AnyLateMaskIsReady() const;
  int num_running() const { return static_cast<int>(running_.size()); }
  int num_waiting() const { return static_cast<int>(waiting_.size()); }
  // Sorted, and each once.
  std::vector<std::string> RunningAdapterNames() const;
  std::vector<std::string> WaitingAdapterNames() const;
  const EngineCounters& counters() const { return counters_; }
  const KvCache& cache() const { return cache_; }

 private:
  bool ReservePages(std::vector<StepPart>& parts);
  void PreemptLast();
  void Admit(StepBudget& budget, std::vector<StepPart>& parts);
  void Start(const SequencePtr& sequence, std::span<const PageKey> hit, int32_t adapter_slot);
  void Speculate(std::vector<StepPart>& parts);
  RequestEvent Accept(const StepPart& part, std::span<const SampleResult> results);
  void Report(const SequencePtr& sequence, RequestEvent event);
  void PublishPages(Sequence& sequence);
  void Release(Sequence& sequence);
  void DropFinished();

  const SchedulerConfig config_;
  KvCache cache_;
  AdapterSlots slots_;
  // Both by priority, then by arrival.
  std::deque<SequencePtr> waiting_;
  std::deque<SequencePtr> running_;
  std::vector<SequenceEvent> events_;
  int64_t num_arrivals_ = 0;
  EngineCounters counters_;
};

}  // namespace nibble
