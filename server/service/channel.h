// Carries the events of one request's choices from the engine's thread to a transport's. The engine
// never waits for a reader: when one falls too far behind, its request fails.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "engine/engine.h"

namespace nibble {

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  struct Entry {
    int choice = 0;
    RequestEvent event;
  };

  explicit Channel(size_t max_unread_tokens) : max_unread_tokens_(max_unread_tokens) {}

  // Starts a choice, whose events then arrive here. Throws what Engine::Submit does.
  void Submit(Engine& engine, int choice, Request request);
  void Cancel(int choice);
  // Cancels every choice. The reader gets the first such error after the events that came before.
  void Fail(const Error& error);

  // As Generation::Watch. An empty function ends the watch.
  void Watch(std::function<void()> wake);
  // Replaces `entries` by the unread ones, and returns the error that follows them, if any.
  std::optional<Error> Take(std::vector<Entry>& entries);

 private:
  class Sink;

  void Push(Entry entry);
  void Announce();

  const size_t max_unread_tokens_;
  std::mutex mutex_;
  std::map<int, RequestHandle> handles_;
  std::vector<Entry> unread_;
  size_t num_unread_tokens_ = 0;
  std::optional<Error> error_;
  std::function<void()> wake_;
  bool woken_ = false;  // Since the last Take.
};

// The channels whose replies have not been delivered yet, for a drain to wait for.
class OpenChannels {
 public:
  // Throws Error(kUnavailable) once a drain has begun.
  void Add(Channel& channel);
  void Remove(Channel& channel);

  // As Service's methods of these names.
  void Withdraw() { withdrawn_ = true; }
  bool withdrawn() const { return withdrawn_; }
  int Drain(std::chrono::milliseconds grace);

 private:
  std::atomic<bool> withdrawn_ = false;
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::set<Channel*> channels_;
  bool draining_ = false;
};

}  // namespace nibble
