#include "server/bench/load.h"

#include <algorithm>
#include <ctime>
#include <random>

namespace nibble::bench {

Run RunLoad(Client& client, const Load& load, const PromptSource& next_prompt,
            const RequestOptions& options, const KeepGoing& keep_going) {
  constexpr double kTickSeconds = 0.1;
  std::mt19937_64 random(load.seed);
  const bool poisson = load.rate > 0;
  const std::clock_t cpu_start = std::clock();
  const double start = Now();
  const double deadline = start + load.max_seconds;
  double next_arrival = start;
  double next_tick = start + kTickSeconds;

  RequestOptions request = options;
  Run run;
  while (Now() < deadline) {
    const int num_sent = static_cast<int>(run.traces.size());
    const int num_open = client.NumOpen();
    const bool more = num_sent < load.num_prompts;
    if (!more && num_open == 0) break;
    if (Now() >= next_tick) {
      if (!keep_going(num_sent - num_open, num_open, Now() - start)) break;
      next_tick = Now() + kTickSeconds;
    }
    if (more && (poisson ? Now() >= next_arrival : num_open < load.concurrency)) {
      if (!load.models.empty()) request.model = load.models[num_sent % load.models.size()];
      client.Send(next_prompt(), request, run.traces.emplace_back());
      // From the last arrival and not from now, so that a delay here does not lower the rate.
      if (poisson) next_arrival += std::exponential_distribution<double>(load.rate)(random);
      client.Poll(Now());  // Replies are timed as they come, also while a burst goes out.
    } else {
      client.Poll(std::min({deadline, next_tick, more && poisson ? next_arrival : deadline}));
    }
  }
  run.seconds = Now() - start;
  run.client_cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  client.CancelAll();
  return run;
}

}  // namespace nibble::bench
