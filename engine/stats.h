// What the engine tells probes and metrics about itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace nibble {

// Counts since the engine was made.
struct EngineCounters {
  int64_t steps = 0;
  int64_t prompt_tokens = 0;  // Of prompts read to their end, cached tokens included.
  int64_t generated_tokens = 0;
  int64_t prefix_query_tokens = 0;
  int64_t prefix_hit_tokens = 0;
  int64_t preemptions = 0;
  int64_t drafts = 0;  // Speculated runs of tokens.
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;
};

struct EngineStats {
  int num_running = 0;
  int num_waiting = 0;
  int num_sliced_tasks = 0;  // Calls of RunInSlices that have not returned.
  // The names of the adapters that running and waiting requests use: sorted, and each once.
  std::vector<std::string> running_adapters;
  std::vector<std::string> waiting_adapters;
  double kv_usage = 0;  // From 0 to 1: the share of pages that requests hold, in the fullest group.
  EngineCounters counters;
  // When a step or a slice last ended, or an idle engine was given work. The engine is wedged if
  // this grows old while there are requests or sliced tasks.
  std::chrono::steady_clock::time_point last_progress;
  std::optional<std::string> failure;  // The back end's fault, after which nothing more is served.
};

}  // namespace nibble
