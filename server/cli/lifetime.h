// How a running server ends: by a signal, in good order, or by a failure of its engine.
#pragma once

#include <chrono>

#include "engine/engine.h"
#include "server/service/service.h"
#include "server/tuning/tuner.h"

namespace nibble {

struct ShutdownTimes {
  std::chrono::seconds delay{0};  // Unready, but still taking requests.
  std::chrono::seconds grace{0};  // For the requests that are open after that.
};

// Returns once a stop signal has come and the open requests have ended; DeferStopSignal must have
// been called. If the engine fails, it lets those requests hear of it and ends the process with
// status 1, for a supervisor to restart. `tuner`, which may be null, is stopped first.
void ServeUntilStopped(Service& service, const Engine& engine, Tuner* tuner,
                       const ShutdownTimes& times);

}  // namespace nibble
