#include "tests/engine/fake_backend.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "engine/scheduler/sampler.h"

namespace nibble::test {
namespace {

// Two, so that keys depend on what attention saw in the layer before.
constexpr size_t kLayersPerGroup = 2;

using FakeLogits = std::array<float, kFakeVocab>;

uint64_t Hash(uint64_t a, uint64_t b) {
  const uint64_t product = (a * 31 + b + 1) * 0xD6E8FEB86659FD93;
  return product ^ (product >> 32);
}

float Noise(uint64_t a, uint64_t b) {
  return static_cast<float>(Hash(Hash(a, b), 0) % 4096) / 4096;
}

int ContentOf(const Adapter& adapter) { return static_cast<int>(adapter.values.at(0)); }

int FirstSeen(int position, int window) {
  return window == 0 ? 0 : std::max(0, position - window + 1);
}

FakeLogits LogitsOf(int32_t token, uint64_t state) {
  FakeLogits logits;
  for (int v = 0; v < kFakeVocab; ++v) logits[v] = Noise(state, v) - 0.5F;
  logits[(token + 1) % 5] += 0.75F;
  logits[kPoisonToken] = -INFINITY;
  return logits;
}

float LogprobOf(int32_t token, uint64_t state) { return -Noise(state, token + kFakeVocab); }

int32_t Choose(FakeLogits logits, float temperature, float uniform) {
  for (int v = 0; v < kFakeVocab; ++v) {
    logits[v] += temperature * Noise(static_cast<uint64_t>(uniform * 0x1p24F), v);
  }
  const auto best =
      static_cast<int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  return std::isfinite(logits[best]) ? best : kNoToken;
}

float Penalize(float logit, float penalty) { return logit > 0 ? logit / penalty : logit * penalty; }

// Returns whether only stop tokens are left.
bool ForbidByGrammar(const Request& request, std::span<const int32_t> output, FakeLogits& logits) {
  const TokenMask mask = FakeGrammar::MaskAfter(output);
  bool must_stop = true;
  for (int v = 0; v < kFakeVocab; ++v) {
    const bool stops = std::count(request.stop_tokens.begin(), request.stop_tokens.end(), v) > 0;
    const bool allowed = stops ? mask.may_end : (mask.words[0] & MaskBit(v)) != 0;
    if (!allowed) logits[v] = -INFINITY;
    must_stop &= stops || !allowed;
  }
  return must_stop;
}

class FakeCursor : public GrammarCursor {
 public:
  explicit FakeCursor(const FakeGrammar& grammar) : grammar_(grammar) {}

  void Advance(int32_t token) override { output_.push_back(token); }
  std::shared_ptr<const TokenMask> Mask() override {
    if (grammar_.on_mask) grammar_.on_mask(output_);
    return std::make_shared<TokenMask>(FakeGrammar::MaskAfter(output_));
  }

 private:
  const FakeGrammar& grammar_;
  std::vector<int32_t> output_;
};

// The options' meaning, written densely and from the whole history.
int32_t ChooseAlone(const Request& request, const std::vector<int32_t>& text, uint64_t state) {
  const SamplingParams& params = request.sampling;
  const auto output = text.begin() + std::ssize(request.prompt);
  FakeLogits logits = LogitsOf(text.back(), state);
  for (int v = 0; v < kFakeVocab; ++v) {
    if (std::count(text.begin(), text.end(), v) > 0) {
      logits[v] = Penalize(logits[v], params.repetition_penalty);
    }
    const auto times = static_cast<float>(std::count(output, text.end(), v));
    logits[v] += (params.logit_bias.contains(v) ? params.logit_bias.at(v) : 0) -
                 params.frequency_penalty * times - (times > 0 ? params.presence_penalty : 0);
  }
  const bool must_stop = request.grammar && ForbidByGrammar(request, {output, text.end()}, logits);
  if (text.end() - output < request.min_tokens && !must_stop) {
    for (const int32_t stop : request.stop_tokens) logits[stop] = -INFINITY;
  }
  return Choose(logits, params.temperature,
                SampleUniform(params.seed, params.choice, static_cast<int>(text.size())));
}

}  // namespace

TokenMask FakeGrammar::MaskAfter(std::span<const int32_t> output) {
  if (output.size() == kLength) return {{0}, true};
  uint64_t state = 0;
  for (const int32_t token : output) state = Hash(state, token);
  // Three tokens at least, of which two may be stop tokens.
  return {{static_cast<uint32_t>(state % 1024 | 7U << state / 1024 % 8)}, state / 8192 % 4 == 1};
}

std::unique_ptr<GrammarCursor> FakeGrammar::Start() const {
  return std::make_unique<FakeCursor>(*this);
}

std::shared_ptr<const ServedAdapter> FakeAdapter(int content, const std::string& name) {
  return std::make_shared<ServedAdapter>(name,
                                         Adapter{{{.rank = 1}}, {static_cast<float>(content)}});
}

void Outcome::Add(const RequestEvent& event) {
  EXPECT_FALSE(finish) << "an event after the last";
  EXPECT_TRUE(tokens.empty() || event.prompt_logprobs.empty());
  tokens.insert(tokens.end(), event.tokens.begin(), event.tokens.end());
  for (const auto& each : event.logprobs) logprobs.push_back(each.chosen.logprob);
  for (const auto& each : event.prompt_logprobs) prompt_logprobs.push_back(each.chosen.logprob);
  finish = event.finish;
  error = event.error;
  num_cached_tokens = event.num_cached_tokens;
}

Outcome RunAlone(const Request& request, const std::vector<int>& windows, int max_context) {
  Outcome outcome{.finish = FinishReason::kLength};
  std::vector<int32_t> text = request.prompt;
  std::vector<std::vector<uint64_t>> keys(windows.size() * kLayersPerGroup);
  for (int position = 0; position + 1 < max_context; ++position) {
    uint64_t state = text[position];
    if (request.adapter) state = Hash(state, ContentOf(request.adapter->weights));
    for (size_t layer = 0; layer < keys.size(); ++layer) {
      keys[layer].push_back(Hash(state, position));
      for (int j = FirstSeen(position, windows[layer % windows.size()]); j <= position; ++j) {
        state = Hash(state, keys[layer][j]);
      }
    }
    if (position + 1 < std::ssize(request.prompt)) {
      if (request.num_prompt_top_logprobs < 0) continue;
      outcome.prompt_logprobs.push_back(LogprobOf(text[position + 1], state));
      continue;
    }
    if (std::ssize(outcome.tokens) == request.max_tokens) break;
    const int32_t token = ChooseAlone(request, text, state);
    text.push_back(token);
    outcome.tokens.push_back(token);
    if (request.num_top_logprobs >= 0) outcome.logprobs.push_back(LogprobOf(token, state));
    if (std::count(request.stop_tokens.begin(), request.stop_tokens.end(), token) > 0) {
      outcome.finish = FinishReason::kStop;
      break;
    }
  }
  return outcome;
}

BackendInfo FakeInfo() {
  return {.page_size = 4,
          .num_pages = 256,
          .max_context = 256,
          .max_sequences = 8,
          .max_step_tokens = 64,
          .max_logit_rows = 16,
          .max_adapters = 2,
          .max_adapter_rank = 1};
}

FakeBackend::FakeBackend(BackendInfo info, std::vector<int> windows)
    : info_(std::move(info)),
      windows_(std::move(windows)),
      slots_(info_.max_adapters),
      keys_(windows_.size() * kLayersPerGroup,
            std::vector<uint64_t>(static_cast<size_t>(info_.num_pages) * info_.page_size)) {}

void FakeBackend::LoadAdapter(int slot, const Adapter& adapter) {
  EXPECT_FALSE(awaits_sample_);
  loaded.push_back(slots_.at(slot) = ContentOf(adapter));
}

void FakeBackend::CheckLimits(const StepPlan& plan) const {
  EXPECT_LE(std::ssize(plan.tokens), info_.max_step_tokens);
  EXPECT_LE(std::ssize(plan.chunks), info_.max_sequences);
  EXPECT_LE(std::ssize(plan.logit_rows), info_.max_logit_rows);
  EXPECT_TRUE(std::is_sorted(plan.logit_rows.begin(), plan.logit_rows.end()));
  EXPECT_TRUE(std::is_partitioned(plan.chunks.begin(), plan.chunks.end(),
                                  [](const auto& chunk) { return chunk.num_rows == 1; }));
  if (!plan.adapters.empty()) {
    EXPECT_EQ(plan.adapters.size(), plan.chunks.size());
    EXPECT_NE(*std::max_element(plan.adapters.begin(), plan.adapters.end()), kNoAdapter);
  }
  int rows = 0;
  int entries = 0;
  for (const AttentionChunk& chunk : plan.chunks) {
    EXPECT_TRUE(chunk.num_rows > 0 && chunk.num_keys <= info_.max_context);
    EXPECT_TRUE(chunk.first_row == rows && chunk.first_table_entry == entries);
    rows += chunk.num_rows;
    entries += (chunk.num_keys + info_.page_size - 1) / info_.page_size;
  }
  EXPECT_EQ(std::ssize(plan.tokens), rows);
  for (const auto& table : plan.page_tables) EXPECT_EQ(std::ssize(table), entries);
}

void FakeBackend::RunLayer(const StepPlan& plan, size_t layer, std::vector<uint64_t>& states) {
  const size_t group = layer % windows_.size();
  // Last chunk first, so that a chunk cannot lean on pages that an earlier one writes in this step.
  for (auto chunk = plan.chunks.rbegin(); chunk != plan.chunks.rend(); ++chunk) {
    const auto key = [&](int position) -> uint64_t& {
      const int page =
          plan.page_tables[group][chunk->first_table_entry + position / info_.page_size];
      return keys_[layer].at(page * info_.page_size + position % info_.page_size);
    };
    const int begin = chunk->num_keys - chunk->num_rows;
    for (int row = 0; row < chunk->num_rows; ++row) {
      key(begin + row) = Hash(states[chunk->first_row + row], begin + row);
    }
    for (int row = 0; row < chunk->num_rows; ++row) {
      uint64_t& state = states[chunk->first_row + row];
      for (int j = FirstSeen(begin + row, windows_[group]); j <= begin + row; ++j) {
        state = Hash(state, key(j));
      }
    }
  }
}

void FakeBackend::Forward(const StepPlan& plan) {
  if (on_forward) on_forward(plan);
  EXPECT_FALSE(std::exchange(awaits_sample_, true));
  EXPECT_TRUE(info_.overlaps_host || !awaits_collect_);
  num_overlapped_steps += awaits_collect_ ? 1 : 0;
  CheckLimits(plan);
  std::vector<int32_t> tokens = plan.tokens;
  for (int32_t& token : tokens) {
    if (token >= 0) continue;
    EXPECT_TRUE(awaits_collect_);
    token = std::max(0, results_.at(PendingRow(token)).chosen.token);
  }
  std::vector<uint64_t> states(tokens.begin(), tokens.end());
  for (size_t i = 0; i < plan.adapters.size(); ++i) {
    if (plan.adapters[i] == kNoAdapter) continue;
    for (uint64_t& state :
         std::span(states).subspan(plan.chunks[i].first_row, plan.chunks[i].num_rows)) {
      state = Hash(state, slots_.at(plan.adapters[i]));
    }
  }
  for (size_t layer = 0; layer < keys_.size(); ++layer) RunLayer(plan, layer, states);
  logit_rows_.clear();
  for (const int32_t row : plan.logit_rows) logit_rows_.emplace_back(tokens.at(row), states[row]);
}

void FakeBackend::Sample(const SamplePlan& plan) {
  EXPECT_TRUE(std::exchange(awaits_sample_, false));
  EXPECT_FALSE(std::exchange(awaits_collect_, true));
  ASSERT_EQ(plan.rows.size(), logit_rows_.size());
  results_.assign(plan.rows.size(), {});
  for (size_t i = 0; i < plan.rows.size(); ++i) {
    const SampleRow& row = plan.rows[i];
    const auto [input, state] = logit_rows_[i];
    if (input == kPoisonToken) continue;
    FakeLogits logits = LogitsOf(input, state);
    std::set<int32_t> adjusted;
    for (int a = row.adjustments_begin; a < row.adjustments_end; ++a) {
      const LogitAdjustment& change = plan.adjustments.at(a);
      EXPECT_TRUE(adjusted.insert(change.token).second);
      logits.at(change.token) = Penalize(logits[change.token], change.penalty) + change.bias;
    }
    for (int v = 0; v < kFakeVocab && row.mask_begin != kNoMask; ++v) {
      if ((plan.masks.at(row.mask_begin) & MaskBit(v)) == 0) logits[v] = -INFINITY;
    }
    const int32_t token = row.forced_token != kNoToken
                              ? row.forced_token
                              : Choose(logits, row.temperature, row.uniform);
    results_[i].chosen = {token, row.num_top_logprobs >= 0 ? LogprobOf(token, state) : NAN};
  }
}

std::span<const SampleResult> FakeBackend::Collect() {
  EXPECT_TRUE(std::exchange(awaits_collect_, false));
  return results_;
}

}  // namespace nibble::test
