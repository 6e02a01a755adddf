// Decides when each request of a load test is sent, and when the test stops.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "server/bench/client.h"

namespace nibble::bench {

// One of `concurrency` and `rate` is 0.
struct Load {
  int concurrency = 0;  // A closed loop: so many are open, and one follows each that ends.
  double rate = 0;      // Poisson arrivals a second, whatever the server does.
  int num_prompts = 0;
  double max_seconds = 0;  // Then the open requests are cut.
  uint64_t seed = 0;       // Of the arrivals.
  // If given, requests take these in turn, in place of the options' model.
  std::vector<std::string> models;
};

struct Run {
  std::deque<Trace> traces;  // In the order sent.
  double seconds = 0;
  double client_cpu_seconds = 0;
};

// Told ten times a second how many requests have ended; false stops the run.
using KeepGoing = std::function<bool(int num_ended, int num_open, double seconds)>;

Run RunLoad(Client& client, const Load& load, const PromptSource& next_prompt,
            const RequestOptions& options, const KeepGoing& keep_going);

}  // namespace nibble::bench
