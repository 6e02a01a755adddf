// A request on its way through the scheduler: its tokens, its pages and how far it has come.
//
// The row at position p reads token p, and its logits decide (or, in the prompt, score) token
// p + 1. The counts include steps that are planned but not yet collected.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/kv_cache.h"
#include "engine/cache/prefix_keys.h"
#include "engine/request.h"
#include "engine/scheduler/config.h"
#include "engine/scheduler/drafter.h"
#include "engine/scheduler/guide.h"
#include "engine/scheduler/sampler.h"

namespace nibble {

// Whom a sequence runs for. The scheduler only carries it.
struct SequenceClient {
  std::shared_ptr<RequestSink> sink;
  std::shared_ptr<std::atomic<bool>> cancelled;
  RequestTimes times;
};

struct Sequence {
  // Does all the work that grows with the prompt, so that the caller's thread pays for it.
  Sequence(Request from, const SchedulerConfig& config);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  void Append(int32_t token);
  // The keys of the full pages among the first `num_tokens` known tokens.
  std::span<const PageKey> KeysWithin(int num_tokens, int page_size) const;

  int prompt_length() const { return static_cast<int>(request.prompt.size()); }
  int num_known() const { return static_cast<int>(tokens.size()); }
  // Whether a step in flight is choosing the next token.
  bool has_pending_token() const { return next_logits >= num_known(); }
  // The rows that could run now. The last token of all needs none.
  int num_runnable() const {
    if (mask_is_late) return 0;
    return std::min(num_known() + has_pending_token(), max_length - 1) - num_computed;
  }
  bool decoding() const { return num_computed >= prompt_length() && num_computed == next_logits; }

  const Request request;
  const int max_length;         // Prompt and output together.
  std::vector<int32_t> tokens;  // The prompt and the accepted output.
  int num_computed = 0;         // Positions in the cache. Preemption takes it back to 0.
  int next_logits;              // The first position whose logits are still wanted.
  int pending_row = 0;          // Where the last planned step samples its last row.
  int64_t arrival = 0;
  int32_t adapter_slot = kNoAdapter;     // Held while it runs.
  std::optional<int> num_cached_tokens;  // Set when first admitted.
  bool mask_is_late = false;             // It sits out steps until its guide is ready.
  bool finished = false;

  PageTables pages;
  std::optional<PrefixKeys> prefix;  // With prefix caching.
  std::optional<Drafter> drafter;    // With speculation.
  std::shared_ptr<Guide> guide;      // With a grammar.
  Sampler sampler;
  SequenceClient client;
};

using SequencePtr = std::shared_ptr<Sequence>;

}  // namespace nibble
