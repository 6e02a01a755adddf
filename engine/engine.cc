#include "engine/engine.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <future>
#include <mutex>
#include <string>
#include <thread>

#include "engine/scheduler/scheduler.h"
#include "engine/served_adapter.h"
#include "engine/step_runner.h"

namespace nibble {
namespace {

using EngineClock = std::chrono::steady_clock;
using Slice = std::function<bool(Backend&, double)>;

SchedulerConfig MakeSchedulerConfig(BackendInfo info, const std::vector<int>& cache_windows,
                                    const EngineOptions& options) {
  // Any request within the context can then run, if need be alone.
  info.max_context = static_cast<int>(
      std::min<int64_t>(info.max_context, int64_t{info.num_pages} * info.page_size));
  return {std::move(info), cache_windows, options.prefix_caching, options.speculation};
}

// Checks what would otherwise let one request harm the others.
void CheckRequest(const Request& request, int vocab_size, const BackendInfo& backend) {
  const int max_context = backend.max_context;
  const auto require = [](bool holds, const std::string& field, const std::string& rule) {
    if (!holds) throw Error(ErrorKind::kInvalidArgument, field + " " + rule, field);
  };
  const auto check_token = [&](int32_t token, const char* field) {
    if (token >= 0 && token < vocab_size) return;
    require(false, field,
            "has the token id " + std::to_string(token) + ", but the vocabulary ends at " +
                std::to_string(vocab_size - 1));
  };
  require(!request.prompt.empty(), "prompt", "must have at least one token");
  if (std::ssize(request.prompt) > max_context) {
    throw Error(ErrorKind::kContextOverflow,
                "the prompt has " + std::to_string(request.prompt.size()) +
                    " tokens, but the maximum context length is " + std::to_string(max_context),
                "prompt");
  }
  require(request.max_tokens >= 0, "max_tokens", "must not be negative");
  require(std::max(request.num_top_logprobs, request.num_prompt_top_logprobs) <= kMaxTopLogprobs,
          "logprobs", "must be at most " + std::to_string(kMaxTopLogprobs));
  require(!request.grammar || !request.stop_tokens.empty(), "stop_token_ids",
          "must have a token with which a constrained reply can end");
  if (request.adapter) {
    require(backend.max_adapters > 0 &&
                LargestRank(request.adapter->weights) <= backend.max_adapter_rank,
            "model", "is an adapter that no slot can hold; see --enable-lora and --max-lora-rank");
  }
  for (const int32_t token : request.prompt) check_token(token, "prompt");
  for (const int32_t token : request.stop_tokens) check_token(token, "stop_token_ids");
  for (const auto& entry : request.sampling.logit_bias) check_token(entry.first, "logit_bias");
}

}  // namespace

// The engine's thread, and the little that it shares with the others.
class Engine::Loop {
 public:
  Loop(std::unique_ptr<Backend> backend, const std::vector<int>& cache_windows, int vocab_size,
       const EngineOptions& options)
      : backend_(std::move(backend)),
        config_(MakeSchedulerConfig(backend_->info(), cache_windows, options)),
        vocab_size_(vocab_size),
        max_requests_(int64_t{config_.backend.max_sequences} + options.max_queued_requests),
        slice_seconds_(options.slice_seconds > 0 ? options.slice_seconds
                                                 : config_.backend.training_slice_seconds),
        scheduler_(config_),
        stats_{.last_progress = EngineClock::now()},
        thread_([this] { Run(); }) {}

  ~Loop() {
    Close(Error(ErrorKind::kUnavailable, "the server is shutting down"));
    thread_.join();
  }

  void Enqueue(SequencePtr sequence) {
    {
      const std::lock_guard lock(mutex_);
      if (closed_) throw Error(ErrorKind::kUnavailable, closed_->what());
      if (num_requests_ >= max_requests_) {
        throw Error(ErrorKind::kOverloaded, "the server is at its limit of " +
                                                std::to_string(max_requests_) +
                                                " running and queued requests; try again later");
      }
      NoteNewWork();
      ++num_requests_;
      inbox_.push_back(std::move(sequence));
    }
    wake_.notify_one();
  }

  std::future<std::optional<Error>> Enqueue(const Slice& slice) {
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error(ErrorKind::kUnavailable, closed_->what());
    NoteNewWork();
    tasks_.push_back({&slice});
    wake_.notify_one();
    return tasks_.back().done.get_future();
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.num_waiting = num_requests_ - stats.num_running;
    stats.num_sliced_tasks = static_cast<int>(tasks_.size());
    return stats;
  }

  const SchedulerConfig& config() const { return config_; }
  int vocab_size() const { return vocab_size_; }
  int64_t max_requests() const { return max_requests_; }

 private:
  // A call of RunInSlices, whose caller keeps the function alive until `done` is set.
  struct SlicedTask {
    const Slice* slice;
    std::promise<std::optional<Error>> done;
  };

  // The time that an engine was idle is no stall. The caller holds the lock.
  void NoteNewWork() {
    if (num_requests_ == 0 && tasks_.empty()) stats_.last_progress = EngineClock::now();
  }

  void Run() {
    try {
      Serve();
    } catch (const std::exception& fault) {
      Close(Error(ErrorKind::kInternal, std::string("the engine failed: ") + fault.what()));
      const std::lock_guard lock(mutex_);
      stats_.failure = fault.what();
    }
    TakeInbox(/*wait=*/false);
    scheduler_.EndIf([](const Sequence&) { return true; }, FinishReason::kError, closed_);
    Deliver();
    // Once closed, no task is added.
    while (!tasks_.empty()) {
      EndFirstTask(Error(ErrorKind::kUnavailable, closed_->what()));
    }
  }

  void Serve() {
    StepRunner runner(scheduler_, *backend_);
    while (TakeInbox(/*wait=*/runner.idle())) {
      scheduler_.EndIf([](const Sequence& each) { return each.client.cancelled->load(); },
                       FinishReason::kCancelled);
      Step step = scheduler_.Next();
      const auto now = EngineClock::now();
      for (const StepPart& part : step.parts) {
        RequestTimes& times = part.sequence->client.times;
        if (times.scheduled == RequestTimes::TimePoint()) times.scheduled = now;
      }
      Deliver();  // A step may take seconds, and neither cancellations nor stats should wait.
      runner.Run(std::move(step));
      Deliver();
      RunSlice();
    }
  }

  // One slice of the first task, which then goes to the back.
  void RunSlice() {
    std::unique_lock lock(mutex_);
    if (tasks_.empty()) return;
    const Slice& slice = *tasks_.front().slice;
    lock.unlock();
    std::optional<Error> error;
    bool finished = true;
    try {
      finished = slice(*backend_, slice_seconds_);
    } catch (const Error& thrown) {
      error = thrown;
    }
    if (finished) return EndFirstTask(std::move(error));
    lock.lock();
    std::rotate(tasks_.begin(), tasks_.begin() + 1, tasks_.end());
  }

  void EndFirstTask(std::optional<Error> error) {
    const std::lock_guard lock(mutex_);
    tasks_.front().done.set_value(std::move(error));
    tasks_.pop_front();
    stats_.last_progress = EngineClock::now();
  }

  // Refuses new requests and ends the loop. The first reason stands.
  void Close(const Error& reason) {
    const std::lock_guard lock(mutex_);
    if (!closed_) closed_ = reason;
    wake_.notify_one();
  }

  // Hands new requests to the scheduler. Returns false once closed.
  bool TakeInbox(bool wait) {
    std::unique_lock lock(mutex_);
    if (wait) wake_.wait(lock, [this] { return closed_ || !inbox_.empty() || !tasks_.empty(); });
    std::vector<SequencePtr> arrivals = std::exchange(inbox_, {});
    const bool open = !closed_;
    lock.unlock();
    for (SequencePtr& sequence : arrivals) scheduler_.Add(std::move(sequence));
    return open;
  }

  void Deliver() {
    std::vector<SequenceEvent> events = scheduler_.TakeEvents();
    const auto now = EngineClock::now();
    {
      // Before the events, so that whoever sees a request end finds it counted and its place free.
      const std::lock_guard lock(mutex_);
      for (const SequenceEvent& each : events) num_requests_ -= each.event.finish ? 1 : 0;
      stats_.num_running = scheduler_.num_running();
      if (config_.backend.max_adapters > 0) {
        stats_.running_adapters = scheduler_.RunningAdapterNames();
        stats_.waiting_adapters = scheduler_.WaitingAdapterNames();
      }
      stats_.kv_usage = scheduler_.cache().usage();
      stats_.counters = scheduler_.counters();
      stats_.last_progress = now;
    }
    for (auto& [sequence, event] : events) {
      event.times = sequence->client.times;
      event.times.event = now;
      sequence->client.sink->OnEvent(std::move(event));
    }
    for (const SequenceEvent& each : events) {
      std::shared_ptr<RequestSink>& sink = each.sequence->client.sink;
      if (sink) sink->Flush();  // A sequence may have two events here, and ends at the first flush.
      if (each.sequence->finished) sink.reset();
    }
  }

  const std::unique_ptr<Backend> backend_;
  const SchedulerConfig config_;
  const int vocab_size_;
  const int64_t max_requests_;
  const double slice_seconds_;
  Scheduler scheduler_;

  mutable std::mutex mutex_;  // Guards the members below it, and is never held during a step.
  std::condition_variable wake_;
  std::vector<SequencePtr> inbox_;
  std::deque<SlicedTask> tasks_;  // Other threads only append.
  int num_requests_ = 0;          // Submitted and not finished.
  std::optional<Error> closed_;
  EngineStats stats_;

  std::thread thread_;  // Last, since it starts at once.
};

Engine::Engine(std::unique_ptr<Backend> backend, const std::vector<int>& cache_windows,
               int vocab_size, const EngineOptions& options)
    : loop_(std::make_unique<Loop>(std::move(backend), cache_windows, vocab_size, options)) {}

Engine::~Engine() = default;

RequestHandle Engine::Submit(Request request, std::shared_ptr<RequestSink> sink) {
  const auto submitted = EngineClock::now();
  CheckRequest(request, vocab_size(), info());
  auto cancelled = std::make_shared<std::atomic<bool>>(false);
  auto sequence = std::make_shared<Sequence>(std::move(request), loop_->config());
  sequence->client = {std::move(sink), cancelled, {.submitted = submitted}};
  loop_->Enqueue(std::move(sequence));
  return RequestHandle(std::move(cancelled));
}

void Engine::RunInSlices(const Slice& slice) {
  if (const std::optional<Error> error = loop_->Enqueue(slice).get()) throw Error(*error);
}

EngineStats Engine::stats() const { return loop_->stats(); }
const BackendInfo& Engine::info() const { return loop_->config().backend; }
int Engine::vocab_size() const { return loop_->vocab_size(); }
int64_t Engine::max_requests() const { return loop_->max_requests(); }

}  // namespace nibble
