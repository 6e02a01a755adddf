// The threads and kernels that the quantizer computes with, and the flag that stops them.
#pragma once

#include <atomic>

#include "engine/base/error.h"
#include "kernels/cpu/context.h"

namespace nibble::quantize {

struct Workers {
  cpu::Context context;
  const std::atomic<bool>* stop = nullptr;  // Optional.

  void ThrowIfStopped() const {
    if (stop != nullptr && *stop) {
      throw Error(ErrorKind::kUnavailable, "interrupted; nothing was written");
    }
  }

  // Calls body(index) for each index in [0, count), in parallel.
  template <typename Body>
  void ForEach(int count, const Body& body) const {
    context.pool.ForEach(count, [&](int index, int /*thread*/) {
      ThrowIfStopped();
      body(index);
    });
  }
};

}  // namespace nibble::quantize
