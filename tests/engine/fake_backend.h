// A toy model, run two ways: by a back end that really keeps its keys in the pages it is given,
// and by a plain loop over one request that shares nothing with the scheduler.
//
// A layer's output is a hash of every key that attention sees, so any wrong page, position or token
// changes the log-probabilities. The model likes to count, which gives speculation something to
// find.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/backend/backend.h"
#include "engine/request.h"
#include "engine/served_adapter.h"
#include "engine/text/grammar/grammar.h"

namespace nibble::test {

constexpr int kFakeVocab = 12;
constexpr int32_t kPoisonToken = kFakeVocab - 1;  // Never generated; its row gives kNoToken.

// Its masks are hashes of the output, so a token that is lost or read twice changes the rest.
class FakeGrammar : public Grammar {
 public:
  static constexpr size_t kLength = 25;  // At which it must end.

  static TokenMask MaskAfter(std::span<const int32_t> output);
  std::unique_ptr<GrammarCursor> Start() const override;

  std::function<void(std::span<const int32_t> output)> on_mask;
};

// It changes every row's state by `content`, which is above 0.
std::shared_ptr<const ServedAdapter> FakeAdapter(int content, const std::string& name = "fake");

// All of a request's events, joined.
struct Outcome {
  void Add(const RequestEvent& event);

  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<float> prompt_logprobs;
  std::optional<FinishReason> finish;
  std::optional<Error> error;
  int num_cached_tokens = 0;
};

Outcome RunAlone(const Request& request, const std::vector<int>& windows, int max_context);

// Roomy limits, without overlap or predicted costs.
BackendInfo FakeInfo();

// Fails the test when a plan or the order of calls breaks the contract of Backend.
class FakeBackend : public Backend {
 public:
  FakeBackend(BackendInfo info, std::vector<int> windows);

  const BackendInfo& info() const override { return info_; }
  void Forward(const StepPlan& plan) override;
  void Sample(const SamplePlan& plan) override;
  std::span<const SampleResult> Collect() override;
  void ReadLogits(int /*index*/, std::span<float> /*out*/) override {}
  void LoadAdapter(int slot, const Adapter& adapter) override;

  std::function<void(const StepPlan&)> on_forward;
  int num_overlapped_steps = 0;
  std::vector<int> loaded;  // The content of each adapter, as often as it was loaded.

 private:
  void CheckLimits(const StepPlan& plan) const;
  void RunLayer(const StepPlan& plan, size_t layer, std::vector<uint64_t>& states);

  BackendInfo info_;
  std::vector<int> windows_;
  std::vector<int> slots_;                                // Their adapters' content.
  std::vector<std::vector<uint64_t>> keys_;               // By layer, then page and offset.
  std::vector<std::pair<int32_t, uint64_t>> logit_rows_;  // Each row's token and last state.
  std::vector<SampleResult> results_;
  bool awaits_sample_ = false;
  bool awaits_collect_ = false;
};

}  // namespace nibble::test
