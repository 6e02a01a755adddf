// Turns a request's sampling options and its history into rows of a SamplePlan.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/backend/step_plan.h"
#include "engine/request.h"
#include "engine/text/grammar/grammar.h"

namespace nibble {

// In [0, 1), and a function of its arguments alone, so that batching cannot change a sample.
float SampleUniform(uint64_t seed, int choice, int position);

class Sampler {
 public:
  // `request` must outlive the sampler.
  explicit Sampler(const Request& request);

  void Record(int32_t generated) { Count(generated, 1); }

  // Adds the row for the next token, then one for the token after each of `drafts`, as if those had
  // been generated.
  void AddRows(std::span<const int32_t> drafts, SamplePlan& plan);
  // Adds the row for the next token, which is one of the mask's or, if it may end, a stop token.
  void AddMaskedRow(const TokenMask& mask, SamplePlan& plan) const;

 private:
  // Why a token's logit may need adjusting.
  struct TokenState {
    int32_t token = 0;
    int times_generated = 0;
    float bias = 0;
    bool in_prompt = false;
    bool stops = false;
  };

  TokenState& StateOf(int32_t token);
  void Count(int32_t token, int change);
  void AddRow(SamplePlan& plan, bool must_stop = false) const;

  const Request& request_;
  int num_generated_ = 0;
  std::vector<TokenState> states_;
  std::unordered_map<int32_t, size_t> state_index_;
};

}  // namespace nibble
