// The server's Prometheus metrics, under vLLM's names and labels so that its dashboards and routers
// work. Every series exists from the start: no request can add one.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/backend/backend.h"
#include "engine/base/error.h"
#include "engine/stats.h"

namespace nibble {

enum class Outcome { kStop, kLength, kAbort, kError };

// What the metrics and the log call a refusal of this kind.
std::string_view RefusalReason(ErrorKind kind);

// One finished choice.
struct ChoiceRecord {
  Outcome outcome = Outcome::kAbort;
  int64_t prompt_tokens = 0;
  int64_t generated_tokens = 0;
  double queue_seconds = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
  double total_seconds = 0;
};

// All methods may be called from any thread.
class Metrics {
 public:
  Metrics(const std::string& model_name, const BackendInfo& backend);
  ~Metrics();

  // Tokens are counted as usage reports them, so that the two agree.
  void CountTokens(int64_t prompt_tokens, int64_t generated_tokens);
  void ObserveFirstToken(double seconds);
  void ObserveNextToken(double seconds);
  // Only choices that ran to their end enter the histograms.
  void ObserveChoice(const ChoiceRecord& record);
  void CountRefusal(ErrorKind kind);

  // Prometheus's text format.
  std::string Render(const EngineStats& engine);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace nibble
