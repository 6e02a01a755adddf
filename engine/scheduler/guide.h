// A sequence's place in its grammar. The engine's thread owns it, and lends it to another for the
// time that a mask takes.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "engine/base/error.h"
#include "engine/text/grammar/grammar.h"
#include "kernels/sampling.h"

namespace nibble {

class Guide {
 public:
  explicit Guide(std::shared_ptr<const Grammar> grammar);

  // `token` was drawn under mask(), which is then out of date.
  void Record(int32_t token);
  // Whether a new mask is needed. If so, the caller must see that Update is called once.
  bool BeginUpdate();
  void Update();  // On any thread.

  bool ready() const { return state_.load(std::memory_order_acquire) == State::kReady; }
  // Once ready, it has one of these two.
  const TokenMask& mask() const { return *mask_; }
  const std::optional<Error>& error() const { return error_; }

  const Grammar* grammar() const { return grammar_.get(); }

 private:
  enum class State { kStale, kUpdating, kReady };

  const std::shared_ptr<const Grammar> grammar_;
  const std::unique_ptr<GrammarCursor> cursor_;
  std::atomic<State> state_ = State::kStale;
  int32_t unread_token_ = kNoToken;
  std::shared_ptr<const TokenMask> mask_;
  std::optional<Error> error_;
};

}  // namespace nibble
