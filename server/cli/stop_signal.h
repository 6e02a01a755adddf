// What SIGTERM and SIGINT do to a server.
#pragma once

#include <chrono>

namespace nibble {

// From now on they end the process at once, with status 0: nothing is being served yet. The
// default action would not do, since a container's first process is exempt from it.
void ExitOnStopSignal();

// From now on the first one is kept for WaitForStopSignal, and a second ends the process.
void DeferStopSignal();

// Whether one came, within `timeout`.
bool WaitForStopSignal(std::chrono::milliseconds timeout);

}  // namespace nibble
