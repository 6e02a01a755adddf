#include "server/service/channel.h"

#include <utility>

namespace nibble {

class Channel::Sink final : public RequestSink {
 public:
  Sink(std::shared_ptr<Channel> channel, int choice)
      : channel_(std::move(channel)), choice_(choice) {}

  void OnEvent(RequestEvent event) override { channel_->Push({choice_, std::move(event)}); }
  // Waking here and not in OnEvent rouses a network thread once for all the streams of a step.
  void Flush() override { channel_->Announce(); }

 private:
  const std::shared_ptr<Channel> channel_;
  const int choice_;
};

void Channel::Submit(Engine& engine, int choice, Request request) {
  RequestHandle handle =
      engine.Submit(std::move(request), std::make_shared<Sink>(shared_from_this(), choice));
  const std::lock_guard lock(mutex_);
  if (!error_) handles_.emplace(choice, std::move(handle));
}

void Channel::Cancel(int choice) {
  const std::lock_guard lock(mutex_);
  handles_.erase(choice);
}

void Channel::Fail(const Error& error) {
  {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = error;
    handles_.clear();
  }
  Announce();
}

void Channel::Watch(std::function<void()> wake) {
  {
    const std::lock_guard lock(mutex_);
    wake_.swap(wake);
    woken_ = false;
  }
  Announce();
}

std::optional<Error> Channel::Take(std::vector<Entry>& entries) {
  entries.clear();
  const std::lock_guard lock(mutex_);
  entries.swap(unread_);
  num_unread_tokens_ = 0;
  woken_ = false;
  return error_;
}

void Channel::Push(Entry entry) {
  {
    const std::lock_guard lock(mutex_);
    if (error_) return;
    if (num_unread_tokens_ < max_unread_tokens_) {
      num_unread_tokens_ += entry.event.tokens.size() + entry.event.prompt_logprobs.size();
      unread_.push_back(std::move(entry));
      return;
    }
  }
  Fail(Error(ErrorKind::kOverloaded, "the reply was read too slowly: the client fell " +
                                         std::to_string(max_unread_tokens_) + " tokens behind"));
}

void Channel::Announce() {
  const std::lock_guard lock(mutex_);
  if (woken_ || !wake_ || (unread_.empty() && !error_)) return;
  woken_ = true;
  wake_();
}

void OpenChannels::Add(Channel& channel) {
  const std::lock_guard lock(mutex_);
  if (draining_) throw Error(ErrorKind::kUnavailable, "the server is shutting down");
  channels_.insert(&channel);
}

void OpenChannels::Remove(Channel& channel) {
  const std::lock_guard lock(mutex_);
  channels_.erase(&channel);
  if (channels_.empty()) emptied_.notify_all();
}

int OpenChannels::Drain(std::chrono::milliseconds grace) {
  const auto is_empty = [this] { return channels_.empty(); };
  std::unique_lock lock(mutex_);
  draining_ = true;
  Withdraw();  // Under the lock, so that whoever sees it is refused too.
  emptied_.wait_for(lock, grace, is_empty);
  const int num_cut = static_cast<int>(channels_.size());
  for (Channel* channel : channels_) {
    channel->Fail(Error(ErrorKind::kUnavailable, "the server shut down before the reply ended"));
  }
  emptied_.wait_for(lock, std::chrono::seconds(1), is_empty);
  return num_cut;
}

}  // namespace nibble
