#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include "engine/scheduler/speculation.h"

namespace nibble {
namespace {

void InsertByRank(std::deque<SequencePtr>& queue, SequencePtr sequence) {
  const auto ranks_before = [](const SequencePtr& a, const SequencePtr& b) {
    return std::tie(a->request.priority, a->arrival) < std::tie(b->request.priority, b->arrival);
  };
  const auto place = std::upper_bound(queue.begin(), queue.end(), sequence, ranks_before);
  queue.insert(place, std::move(sequence));
}

// Whether a sequence of this step is on its way to publishing `key` as its page number `page`.
bool WillPublish(std::span<const StepPart> parts, int page, const PageKey& key) {
  return std::any_of(parts.begin(), parts.end(), [&](const StepPart& part) {
    const Sequence& sequence = *part.sequence;
    if (sequence.pages.num_published > page) return false;
    const std::span<const PageKey> keys = sequence.prefix->keys();
    return page < std::ssize(keys) && keys[page] == key;
  });
}

// A grammar has no dead ends, but a request can forbid its one way on, and a tokenizer can lack it.
bool IsStuck(const Sequence& sequence) {
  TokenMask mask = sequence.guide->mask();
  for (const int32_t stop : sequence.request.stop_tokens) mask.words[stop / 32] &= ~MaskBit(stop);
  return !mask.may_end &&
         std::all_of(mask.words.begin(), mask.words.end(), [](uint32_t word) { return word == 0; });
}

Error WhyNoToken(const StepPart& part) {
  if (part.needs_mask() && IsStuck(*part.sequence)) {
    return {ErrorKind::kInvalidArgument,
            "the constraint cannot be met: what must come next is among `stop_token_ids`, or is a "
            "character that the model has no token for"};
  }
  return {ErrorKind::kInternal,
          "no token could be chosen: the model's logits are not finite, or the request forbids "
          "every token"};
}

std::vector<std::string> AdapterNamesOf(const std::deque<SequencePtr>& queue) {
  std::set<std::string_view> names;
  for (const SequencePtr& sequence : queue) {
    if (sequence->request.adapter) names.insert(sequence->request.adapter->name);
  }
  return {names.begin(), names.end()};
}

}  // namespace

Scheduler::Scheduler(SchedulerConfig config)
    : config_(std::move(config)),
      cache_(config_.cache_windows, config_.backend.num_pages, config_.backend.page_size),
      slots_(config_.backend.max_adapters) {}

void Scheduler::Add(SequencePtr sequence) {
  sequence->arrival = num_arrivals_++;
  if (sequence->next_logits + 1 < sequence->max_length) {
    InsertByRank(waiting_, std::move(sequence));
  } else {  // Nothing to generate and nothing to score.
    counters_.prompt_tokens += sequence->prompt_length();
    Report(sequence, {.finish = FinishReason::kLength});
  }
}

void Scheduler::EndIf(const std::function<bool(const Sequence&)>& chosen, FinishReason reason,
                      const std::optional<Error>& error) {
  const size_t num_events = events_.size();
  for (const auto* queue : {&running_, &waiting_}) {
    for (const SequencePtr& sequence : *queue) {
      if (chosen(*sequence)) Report(sequence, {.finish = reason, .error = error});
    }
  }
  if (events_.size() > num_events) DropFinished();
}

Step Scheduler::Next() {
  for (const SequencePtr& sequence : running_) {
    if (sequence->mask_is_late && sequence->guide->ready()) sequence->mask_is_late = false;
  }
  const auto num_decoding = std::count_if(running_.begin(), running_.end(), [](const auto& each) {
    return each->decoding() && each->num_runnable() > 0;
  });
  StepBudget budget(config_, static_cast<int>(num_decoding));
  std::vector<StepPart> parts;
  parts.reserve(running_.size());
  for (const SequencePtr& sequence : running_) {
    if (sequence->num_runnable() == 0) continue;
    const int rows = sequence->decoding() ? 1 : budget.TakePrefill(*sequence);
    const int begin = sequence->num_computed;
    if (rows > 0) parts.push_back({sequence, begin, begin + rows});
  }
  if (ReservePages(parts)) {
    Admit(budget, parts);
    // A prompt makes surer use of spare rows than a guess does.
    if (config_.speculation && std::ssize(parts) == num_decoding) Speculate(parts);
  }
  Step step = MakeStep(std::move(parts), cache_);
  step.loads = slots_.TakeLoads();
  // Steps run in order, so the next one may already read what this one writes.
  for (const StepPart& part : step.parts) PublishPages(*part.sequence);
  return step;
}

void Scheduler::SettleMasks(Step& step) {
  for (StepPart& part : step.parts) {
    if (!part.needs_mask()) continue;
    Sequence& sequence = *part.sequence;
    if (!sequence.guide->ready()) {
      part.postponed = sequence.mask_is_late = true;
      sequence.num_computed = sequence.next_logits = part.end - 1;
    } else if (sequence.guide->error()) {
      Report(part.sequence, {.finish = FinishReason::kError, .error = sequence.guide->error()});
      DropFinished();
    }
  }
}

bool Scheduler::AnyLateMaskIsReady() const {
  return std::any_of(running_.begin(), running_.end(), [](const SequencePtr& sequence) {
    return sequence->mask_is_late && sequence->guide->ready();
  });
}

// Finds pages for the parts, which are in rank order, at the cost of the lowest ranks. Returns
// whether it did without preemption.
bool Scheduler::ReservePages(std::vector<StepPart>& parts) {
  const size_t num_running = running_.size();
  for (size_t i = 0; i < parts.size();) {
    if (cache_.Advance(parts[i].sequence->pages, parts[i].begin, parts[i].end)) {
      ++i;
      continue;
    }
    if (parts.back().sequence == running_.back()) parts.pop_back();
    PreemptLast();
  }
  return running_.size() == num_running;
}

void Scheduler::PreemptLast() {
  Release(*running_.back());
  running_.back()->mask_is_late = false;
  InsertByRank(waiting_, std::move(running_.back()));
  running_.pop_back();
  ++counters_.preemptions;
}

void Scheduler::Admit(StepBudget& budget, std::vector<StepPart>& parts) {
  const BackendInfo& limits = config_.backend;
  const int max_running = std::min(limits.max_sequences, limits.max_step_tokens);
  slots_.BeginAdmission();
  auto next = waiting_.begin();
  while (next != waiting_.end() && num_running() < max_running && !budget.exhausted()) {
    const SequencePtr sequence = *next;
    const ServedAdapter* const adapter = sequence->request.adapter.get();
    const std::optional<int> slot = adapter ? slots_.Ask(*adapter, sequence->arrival) : kNoAdapter;
    if (!slot) {
      ++next;  // It holds up only those that want the slot for which it waits.
      continue;
    }
    // A cached position gives no logits.
    const auto keys = sequence->KeysWithin(sequence->next_logits, limits.page_size);
    const int num_hit = cache_.LongestHit(keys);
    if (num_hit < std::ssize(keys) && WillPublish(parts, num_hit, keys[num_hit])) {
      ++next;  // A step later it can share those pages.
      continue;
    }
    // A spare page for each running sequence keeps the newcomer from being preempted at once.
    const auto hit = keys.first(num_hit);
    if (!cache_.HasRoom(hit, sequence->num_known(), limits.max_step_tokens, num_running())) break;
    next = waiting_.erase(next);
    Start(sequence, hit, *slot);
    const int begin = sequence->num_computed;
    parts.push_back({sequence, begin, begin + budget.TakePrefill(*sequence)});
    cache_.Advance(sequence->pages, begin, parts.back().end);
  }
}

void Scheduler::Start(const SequencePtr& sequence, std::span<const PageKey> hit,
                      int32_t adapter_slot) {
  sequence->adapter_slot = adapter_slot;
  if (adapter_slot != kNoAdapter) {
    slots_.Take(adapter_slot, sequence->request.adapter, num_arrivals_);
  }
  sequence->pages = cache_.Attach(hit);
  sequence->num_computed = static_cast<int>(hit.size()) * config_.backend.page_size;
  if (!sequence->num_cached_tokens) {
    sequence->num_cached_tokens = sequence->num_computed;
    counters_.prefix_hit_tokens += sequence->num_computed;
    if (config_.prefix_caching) counters_.prefix_query_tokens += sequence->prompt_length();
  }
  InsertByRank(running_, sequence);
}

void Scheduler::Speculate(std::vector<StepPart>& parts) {
  // A guess under a grammar would need a mask of its own. And a device would stop overlapping its
  // steps, for the constrained rows too.
  const auto is_guided = [](const StepPart& part) { return part.sequence->guide != nullptr; };
  if (config_.backend.overlaps_host && std::any_of(parts.begin(), parts.end(), is_guided)) return;
  AddDrafts(parts, config_.backend);
  for (StepPart& part : parts) {
    if (is_guided(part)) part.drafts.clear();
    // A guess is not worth a preemption.
    if (!part.drafts.empty() &&
        !cache_.Advance(part.sequence->pages, part.begin, part.num_keys())) {
      part.drafts.clear();
    }
  }
}

void Scheduler::Commit(const Step& step, std::span<const SampleResult> results) {
  ++counters_.steps;
  bool any_finished = false;
  for (const StepPart& part : step.parts) {
    const auto own = results.first(part.num_logit_rows() - (part.postponed ? 1 : 0));
    results = results.subspan(part.num_logit_rows());
    Sequence& sequence = *part.sequence;
    if (own.empty() || sequence.finished) continue;
    RequestEvent event = Accept(part, own);
    if (!part.drafts.empty() && !event.tokens.empty()) {
      // Rejected rows stay uncounted, and the next step writes over them.
      const int num_accepted = static_cast<int>(event.tokens.size()) - 1;
      sequence.num_computed += num_accepted;
      sequence.next_logits += num_accepted;
      ++counters_.drafts;
      counters_.draft_tokens += std::ssize(part.drafts);
      counters_.accepted_draft_tokens += num_accepted;
    }
    Report(part.sequence, std::move(event));
    any_finished |= sequence.finished;
  }
  if (any_finished) DropFinished();
}

// Reads a part's results, up to the sequence's end or the first that differs from its draft.
RequestEvent Scheduler::Accept(const StepPart& part, std::span<const SampleResult> results) {
  Sequence& sequence = *part.sequence;
  const Request& request = sequence.request;
  RequestEvent event;
  for (int i = 0; i < std::ssize(results) && !event.finish; ++i) {
    const int32_t token = results[i].chosen.token;
    if (token == kNoToken) {
      // On a GPU a NaN also reaches earlier rows of its chunk, whose pages others would reuse.
      cache_.Withdraw(sequence.pages);
      event.finish = FinishReason::kError;
      event.error = WhyNoToken(part);
      break;
    }
    const int position = part.logits_begin + i + 1;
    if (position + 1 == sequence.max_length) event.finish = FinishReason::kLength;
    if (position == std::min(sequence.prompt_length(), sequence.max_length - 1)) {
      counters_.prompt_tokens += sequence.prompt_length();
    }
    if (position < sequence.prompt_length()) {
      event.prompt_logprobs.push_back(results[i]);
      continue;
    }
    sequence.Append(token);
    ++counters_.generated_tokens;
    event.tokens.push_back(token);
    if (request.num_top_logprobs >= 0) event.logprobs.push_back(results[i]);
    if (std::count(request.stop_tokens.begin(), request.stop_tokens.end(), token) > 0) {
      event.finish = FinishReason::kStop;
    }
    if (i < std::ssize(part.drafts) && token != part.drafts[i]) break;
  }
  return event;
}

void Scheduler::Report(const SequencePtr& sequence, RequestEvent event) {
  event.num_cached_tokens = sequence->num_cached_tokens.value_or(0);
  if (event.finish) {
    sequence->finished = true;
    Release(*sequence);
  }
  events_.push_back({sequence, std::move(event)});
}

void Scheduler::PublishPages(Sequence& sequence) {
  cache_.Publish(sequence.pages,
                 sequence.KeysWithin(sequence.num_computed, config_.backend.page_size));
}

void Scheduler::Release(Sequence& sequence) {
  PublishPages(sequence);
  cache_.Release(sequence.pages);
  sequence.num_computed = 0;
  if (sequence.adapter_slot != kNoAdapter) slots_.Release(sequence.adapter_slot);
  sequence.adapter_slot = kNoAdapter;
}

void Scheduler::DropFinished() {
  const auto finished = [](const SequencePtr& sequence) { return sequence->finished; };
  std::erase_if(running_, finished);
  std::erase_if(waiting_, finished);
}

std::vector<std::string> Scheduler::RunningAdapterNames() const { return AdapterNamesOf(running_); }
std::vector<std::string> Scheduler::WaitingAdapterNames() const { return AdapterNamesOf(waiting_); }

std::vector<SequenceEvent> Scheduler::TakeEvents() { return std::exchange(events_, {}); }

}  // namespace nibble
