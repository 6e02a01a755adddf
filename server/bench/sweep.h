// A whole load test: runs each of its points, prints the figures and writes the files.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/bench/client.h"

namespace nibble::bench {

struct SweepOptions {
  std::string url = "http://127.0.0.1:8000";
  std::string grpc_address;  // If given, in place of `url`.
  ClientAccess access;
  std::vector<std::string> models;  // Requests take them in turn. Without any, the server is asked.
  RequestOptions request;
  PromptShape shape;
  std::string prompt_file;
  std::vector<int> concurrencies = {1};
  std::vector<double> rates;  // If given, in place of `concurrencies`.
  int num_prompts = 0;        // For each point; 0 chooses by the load.
  double max_seconds = 600;   // For each point.
  std::optional<uint32_t> seed;
  std::string json_file;
  std::string svg_file;
};

// Ends early, with the figures so far, once `interrupted` has returned true. Throws Error if it
// cannot start, and after reporting if a request failed.
void RunSweep(const SweepOptions& options, const std::function<bool()>& interrupted);

}  // namespace nibble::bench
