#include "engine/scheduler/guide.h"

#include <exception>
#include <utility>

namespace nibble {

Guide::Guide(std::shared_ptr<const Grammar> grammar)
    : grammar_(std::move(grammar)), cursor_(grammar_->Start()) {}

void Guide::Record(int32_t token) {
  unread_token_ = token;
  state_ = State::kStale;
}

bool Guide::BeginUpdate() {
  State stale = State::kStale;
  return state_.compare_exchange_strong(stale, State::kUpdating);
}

void Guide::Update() {
  try {
    if (unread_token_ != kNoToken) cursor_->Advance(unread_token_);
    mask_ = cursor_->Mask();
  } catch (const Error& error) {
    error_ = error;
  } catch (const std::exception& fault) {
    error_ = Error(ErrorKind::kInternal, fault.what());
  }
  state_.store(State::kReady, std::memory_order_release);
}

}  // namespace nibble
