#include "engine/scheduler/sampler.h"

#include <algorithm>
#include <limits>

namespace nibble {
namespace {

// One round of SplitMix64: every input bit reaches every output bit.
uint64_t MixBits(uint64_t bits) {
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace

float SampleUniform(uint64_t seed, int choice, int position) {
  const uint64_t bits = MixBits(MixBits(MixBits(seed) + choice) + position);
  return static_cast<float>(bits >> 40) * 0x1p-24F;  // A float holds 24 bits exactly.
}

Sampler::Sampler(const Request& request) : request_(request) {
  for (const auto& [token, bias] : request.sampling.logit_bias) StateOf(token).bias = bias;
  if (request.min_tokens > 0) {
    for (const int32_t token : request.stop_tokens) StateOf(token).stops = true;
  }
  if (request.sampling.repetition_penalty != 1) {
    for (const int32_t token : request.prompt) StateOf(token).in_prompt = true;
  }
}

Sampler::TokenState& Sampler::StateOf(int32_t token) {
  const auto [entry, is_new] = state_index_.try_emplace(token, states_.size());
  if (is_new) states_.push_back({.token = token});
  return states_[entry->second];
}

void Sampler::Count(int32_t token, int change) {
  num_generated_ += change;
  const SamplingParams& params = request_.sampling;
  if (params.presence_penalty != 0 || params.frequency_penalty != 0 ||
      params.repetition_penalty != 1) {
    StateOf(token).times_generated += change;
  }
}

void Sampler::AddRows(std::span<const int32_t> drafts, SamplePlan& plan) {
  AddRow(plan);
  for (const int32_t draft : drafts) {
    Count(draft, 1);
    AddRow(plan);
  }
  for (const int32_t draft : drafts) Count(draft, -1);
}

void Sampler::AddMaskedRow(const TokenMask& mask, SamplePlan& plan) const {
  const auto words = plan.masks.insert(plan.masks.end(), mask.words.begin(), mask.words.end());
  for (const int32_t stop : request_.stop_tokens) words[stop / 32] &= ~MaskBit(stop);
  AddRow(plan, std::all_of(words, plan.masks.end(), [](uint32_t word) { return word == 0; }));
  plan.rows.back().mask_begin = static_cast<int32_t>(words - plan.masks.begin());
  if (!mask.may_end) return;
  for (const int32_t stop : request_.stop_tokens) words[stop / 32] |= MaskBit(stop);
}

void Sampler::AddRow(SamplePlan& plan, bool must_stop) const {
  const SamplingParams& params = request_.sampling;
  const auto begin = static_cast<int32_t>(plan.adjustments.size());
  for (const TokenState& state : states_) {
    LogitAdjustment adjustment{.token = state.token, .bias = state.bias};
    if (state.in_prompt || state.times_generated > 0) {
      adjustment.penalty = params.repetition_penalty;
    }
    if (state.times_generated > 0) {
      adjustment.bias -= params.presence_penalty + params.frequency_penalty * state.times_generated;
    }
    if (state.stops && num_generated_ < request_.min_tokens && !must_stop) {
      adjustment.bias = -std::numeric_limits<float>::infinity();
    }
    if (adjustment.penalty != 1 || adjustment.bias != 0) plan.adjustments.push_back(adjustment);
  }
  const int position = static_cast<int>(request_.prompt.size()) + num_generated_;
  plan.rows.push_back({.temperature = params.temperature,
                       .min_p = params.min_p,
                       .top_p = params.top_p,
                       .top_k = params.top_k,
                       .uniform = SampleUniform(params.seed, params.choice, position),
                       .num_top_logprobs = request_.num_top_logprobs,
                       .adjustments_begin = begin,
                       .adjustments_end = static_cast<int32_t>(plan.adjustments.size())});
}

}  // namespace nibble
