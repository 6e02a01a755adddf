// Runs a model through the real engine on a device, and measures how far its log-probabilities are
// from those that make_expected.py took from transformers.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/model/model.h"

namespace nibble::parity {

struct Target {
  std::string name;
  BackendOptions options;

  bool is_cpu() const { return options.device == Device::kCpu; }
  // Why it cannot run here, if it cannot.
  std::optional<std::string> WhyNot() const { return is_cpu() ? std::nullopt : WhyNoCuda(); }
};

inline void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

// The CPU, then CUDA in each type with each set of kernels.
std::vector<Target> AllTargets();

// What transformers made of one text.
struct Reference {
  Quantization quantization = Quantization::kNone;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;  // Entry i is of token i + 1.

  // For seeded models: the likeliest continuation of the text's first tokens, and how far each of
  // its tokens led the next best.
  int greedy_prompt_length = 0;
  std::vector<int32_t> greedy_tokens;
  std::vector<float> greedy_margins;
};

// `quantization` is "none", "int8" or "int4".
Reference ReadReference(const std::filesystem::path& path, const std::string& quantization);

struct Outcome {
  std::vector<float> prompt_logprobs;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  int num_cached_tokens = 0;
};

Engine StartEngine(const Program& program, const BackendOptions& options);

// `tap` sees each plan on its way to the back end, on the engine's thread, and may change it.
Engine StartTappedEngine(const Program& program, const BackendOptions& options,
                         std::function<void(StepPlan&)> tap,
                         const EngineOptions& engine_options = {});

// Submits the requests between two steps, so that timing cannot part them, and waits for all. A
// request that fails throws its error.
std::vector<Outcome> RunAll(Engine& engine, const std::vector<Request>& requests);

// The log-probability of each token but the first, from reading them as a prompt.
std::vector<float> Score(Engine& engine, const std::vector<int32_t>& tokens);

// Absolute differences of log-probabilities. A NaN or a missing entry counts as infinite.
struct Distance {
  double mean = 0;
  double largest = 0;
};

Distance Measure(std::span<const float> got, std::span<const float> want);
testing::AssertionResult IsWithin(const Distance& distance, const Distance& limit);

// Puts the measured distance into the test's output.
void Report(const std::string& what, const Distance& distance);

}  // namespace nibble::parity
