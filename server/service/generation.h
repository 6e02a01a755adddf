// A request in progress, as a transport holds it. Destroying it cancels whatever still runs.
#pragma once

#include <functional>
#include <string>

#include "server/service/reply.h"

namespace nibble {

// Use it from one thread at a time, and destroy it before its Service. Keep it until the reply has
// been written, since a drain waits for that.
class Generation {
 public:
  virtual ~Generation() = default;

  // Calls `wake` when Take has something to return, at once if it already has, and then at most
  // once after each Take. It mostly runs on the engine's thread, under a lock: it must hand over to
  // another thread, not block, throw or use this object. It is never called after the destructor.
  virtual void Watch(std::function<void()> wake) = 0;

  // Turns the tokens that have arrived into text. Never waits, and may return no delta.
  virtual Progress Take() = 0;

  virtual const std::string& id() const = 0;     // Random: 24 hexadecimal digits.
  virtual const std::string& model() const = 0;  // The served name that was asked for.
};

}  // namespace nibble
