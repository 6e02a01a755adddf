// What the scheduler knows of the model, the device and the user's choices.
#pragma once

#include <vector>

#include "engine/backend/backend.h"

namespace nibble {

struct SchedulerConfig {
  BackendInfo backend;  // Its pages must hold one sequence of max_context tokens.
  std::vector<int> cache_windows;
  bool prefix_caching = true;
  bool speculation = true;
};

}  // namespace nibble
