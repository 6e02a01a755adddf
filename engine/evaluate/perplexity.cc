#include "engine/evaluate/perplexity.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/error.h"

namespace nibble {
namespace {

// Only bounds the scratch space: a step has no more rows than the back end gives logits for.
constexpr int kEvaluationStepTokens = 256;

// What a model expects after one position.
struct Prediction {
  double LogProbability(int32_t token) const { return logits[token] - logits[best] - log_total; }

  std::vector<float> logits;
  std::vector<float> weights;  // exp(logit - the best logit)
  double log_total = 0;        // Of the weights.
  int32_t best = 0;
};

// Steps a back end through one window after another, in the same pages.
class WindowReader {
 public:
  WindowReader(const EvaluatedModel& model, int context, int vocab_size, std::string role)
      : role_(std::move(role)) {
    BackendOptions options = model.options;
    options.max_context = context;
    options.kv_cache_tokens = context;
    options.max_sequences = 1;
    options.max_step_tokens = kEvaluationStepTokens;
    backend_ = MakeBackend(model.program, options);
    plan_.page_tables.resize(model.program.cache_windows.size());
    row_.resize(model.program.vocab_size);
    prediction_.weights.resize(vocab_size);
  }

  // Positions are asked for in order, from 0 to the last but one.
  const Prediction& PredictAfter(const TokenWindow& window, int position) {
    if (position == 0 || position == step_begin_ + std::ssize(plan_.tokens)) Step(window, position);
    backend_->ReadLogits(position - step_begin_, row_);
    std::vector<float>& logits = prediction_.logits;
    logits.assign(row_.begin(), row_.begin() + std::ssize(prediction_.weights));
    const auto best = std::max_element(logits.begin(), logits.end());
    prediction_.best = static_cast<int32_t>(best - logits.begin());
    double total = 0;
    float zero_or_nan = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
      prediction_.weights[i] = std::exp(logits[i] - *best);
      total += prediction_.weights[i];
      zero_or_nan += logits[i] * 0;
    }
    if (zero_or_nan != 0) {
      throw Error(ErrorKind::kBadModel, "the " + role_ + " gave a logit that is not finite");
    }
    prediction_.log_total = std::log(total);
    return prediction_;
  }

 private:
  void Step(const TokenWindow& window, int begin) {
    const BackendInfo& info = backend_->info();
    const int end = std::min(begin + info.max_logit_rows, static_cast<int>(window.size()) - 1);
    step_begin_ = begin;
    plan_.tokens.assign(window.begin() + begin, window.begin() + end);
    plan_.chunks = {{.num_rows = end - begin, .num_keys = end}};
    plan_.logit_rows.resize(end - begin);
    std::iota(plan_.logit_rows.begin(), plan_.logit_rows.end(), 0);
    for (std::vector<int32_t>& table : plan_.page_tables) {
      table.resize((end - 1) / info.page_size + 1);
      std::iota(table.begin(), table.end(), 0);
    }
    backend_->Forward(plan_);
  }

  const std::string role_;
  std::unique_ptr<Backend> backend_;
  StepPlan plan_;
  int step_begin_ = 0;
  std::vector<float> row_;  // It may end with rows that only pad the vocabulary.
  Prediction prediction_;
};

double KlDivergence(const Prediction& reference, const Prediction& model) {
  double sum = 0;
  for (int32_t token = 0; token < std::ssize(reference.weights); ++token) {
    sum +=
        reference.weights[token] * (reference.LogProbability(token) - model.LogProbability(token));
  }
  return std::max(sum / std::exp(reference.log_total), 0.0);
}

struct ScoreSums {
  void Add(int32_t next, const Prediction& model, const Prediction* reference) {
    ++count;
    loss -= model.LogProbability(next);
    if (reference == nullptr) return;
    reference_loss -= reference->LogProbability(next);
    const double divergence = KlDivergence(*reference, model);
    kl += divergence;
    kl_squares += divergence * divergence;
    agreements += model.best == reference->best ? 1 : 0;
  }

  Comparison Compare() const {
    const double mean = kl / count;
    const double variance = std::max(kl_squares / count - mean * mean, 0.0);
    return {std::exp(reference_loss / count), mean, std::sqrt(variance / std::max(count - 1, 1.0)),
            agreements / count};
  }

  double count = 0;
  double loss = 0;
  double reference_loss = 0;
  double kl = 0;
  double kl_squares = 0;
  double agreements = 0;
};

}  // namespace

Evaluation Evaluate(const EvaluatedModel& model, const EvaluatedModel* reference,
                    std::span<const TokenWindow> windows,
                    const std::function<void(double)>& progress) {
  int vocab_size = model.program.vocab_size;
  if (reference != nullptr) vocab_size = std::min(vocab_size, reference->program.vocab_size);
  int context = 0;
  int64_t num_tokens = 0;
  for (const TokenWindow& window : windows) {
    CheckTokens(window, vocab_size);
    context = std::max(context, static_cast<int>(window.size()));
    num_tokens += std::ssize(window) - 1;
  }

  WindowReader reader(model, context, vocab_size, "model");
  std::optional<WindowReader> reference_reader;
  if (reference != nullptr) reference_reader.emplace(*reference, context, vocab_size, "reference");
  ScoreSums sums;
  for (const TokenWindow& window : windows) {
    for (int position = 0; position + 1 < std::ssize(window); ++position) {
      sums.Add(window[position + 1], reader.PredictAfter(window, position),
               reference_reader ? &reference_reader->PredictAfter(window, position) : nullptr);
      if (progress) progress(sums.count / static_cast<double>(num_tokens));
    }
  }
  Evaluation evaluation = {num_tokens, std::exp(sums.loss / sums.count)};
  if (reference != nullptr) evaluation.comparison = sums.Compare();
  return evaluation;
}

}  // namespace nibble
