// The figures of one run, from its traces. A figure that the run cannot give is absent.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/bench/load.h"

namespace nibble::bench {

struct Distribution {
  double mean = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
  double max = 0;
};

// Percentiles are interpolated between the two nearest samples.
std::optional<Distribution> DistributionOf(std::vector<double> samples);

// The time during which all of a closed loop's streams are between their first and last tokens, so
// that none of its prompts is being prefilled.
struct SteadyDecode {
  double seconds = 0;
  double tokens_per_second = 0;
  std::optional<double> mean_context;  // Prompt and output so far, averaged over the tokens.
  double longest_gap_seconds = 0;
};

struct Summary {
  Load load;
  double seconds = 0;
  double client_cpu_share = 0;  // Of one core.
  int num_completed = 0;
  int num_failed = 0;
  int num_cut = 0;
  int num_without_usage = 0;          // Their chunks were counted as one token each.
  std::map<std::string, int> errors;  // How often each message came.

  // The rest leaves failed requests out.
  TokenUsage tokens;
  double output_tokens_per_second = 0;
  // Uncached prompt tokens, over the time in which any request waited for its first token.
  std::optional<double> prefill_tokens_per_second;
  std::optional<SteadyDecode> decode;
  // In seconds.
  std::optional<Distribution> first_token;
  std::optional<Distribution> inter_token;  // Tokens that arrive together are 0 apart.
  std::optional<Distribution> per_token;    // Each request's mean time between tokens.
  std::optional<Distribution> request;
};

Summary Summarize(const Load& load, const Run& run);

}  // namespace nibble::bench
