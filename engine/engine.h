// The engine: takes requests from any thread and runs them, batched, on a thread of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "engine/backend/backend.h"
#include "engine/request.h"
#include "engine/stats.h"

namespace nibble {

struct EngineOptions {
  int max_queued_requests = 1024;  // Beyond those that run.
  bool prefix_caching = true;
  bool speculation = true;
  double slice_seconds = 0;  // What RunInSlices may add between two steps; 0 is the back end's.
};

// Cancels its request when told to or destroyed. It may outlive the request and the engine.
class RequestHandle {
 public:
  RequestHandle() = default;
  explicit RequestHandle(std::shared_ptr<std::atomic<bool>> cancelled)
      : cancelled_(std::move(cancelled)) {}
  RequestHandle(RequestHandle&&) noexcept = default;
  RequestHandle& operator=(RequestHandle&& other) noexcept {
    Cancel();
    cancelled_ = std::move(other.cancelled_);
    return *this;
  }
  ~RequestHandle() { Cancel(); }

  // From any thread. A request that has not finished ends within two steps, with kCancelled.
  void Cancel() const {
    if (cancelled_) cancelled_->store(true, std::memory_order_relaxed);
  }

 private:
  std::shared_ptr<std::atomic<bool>> cancelled_;
};

// All methods may be called from any thread, and none waits for a step.
class Engine {
 public:
  // `cache_windows` and `vocab_size` are those of the Program that the back end was made from.
  Engine(std::unique_ptr<Backend> backend, const std::vector<int>& cache_windows, int vocab_size,
         const EngineOptions& options = {});
  // Ends the requests that are left with Error(kUnavailable).
  ~Engine();

  // Throws, and then never calls the sink: kInvalidArgument (an empty prompt, a token outside the
  // vocabulary, an adapter that no slot can hold), kContextOverflow, kOverloaded, or kUnavailable
  // after a failure. The sink may be called before this returns, and is let go after its last
  // event.
  [[nodiscard]] RequestHandle Submit(Request request, std::shared_ptr<RequestSink> sink);

  // Calls `slice` on the engine's thread, once between every two steps and on end while there are
  // none, until it returns true. It is told how long it may take. Unlike the other methods this one
  // waits; it throws what `slice` threw if that was an Error, or kUnavailable if the engine ends.
  // Any other exception is a fault of the back end, which ends the engine. Callers take turns.
  void RunInSlices(const std::function<bool(Backend& backend, double seconds)>& slice);

  EngineStats stats() const;
  const BackendInfo& info() const;  // Prompt and output together fit info().max_context.
  int vocab_size() const;
  int64_t max_requests() const;  // Running and queued together.

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace nibble
