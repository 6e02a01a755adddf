// Measures how well a model predicts a text, and how far its predictions are from another model's.
// It holds one row of logits at a time, however long the text.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "engine/backend/backend.h"
#include "engine/evaluate/text_windows.h"

namespace nibble {

// Means over the scored tokens, in nats.
struct Comparison {
  double reference_perplexity = 0;
  double kl_divergence = 0;  // KL(reference || model), over the whole vocabulary.
  double kl_standard_error = 0;
  double top1_agreement = 0;  // The share of positions at which both like the same token best.
};

struct Evaluation {
  int64_t num_tokens = 0;  // Every token of a window but its first is scored.
  double perplexity = 0;
  std::optional<Comparison> comparison;  // If there was a reference.
};

struct EvaluatedModel {
  const Program& program;
  BackendOptions options;  // Its context is chosen to fit the windows.
};

// There is at least one window, and each has two tokens or more. The models share a tokenizer, and
// `reference` may be null. Throws Error if a logit is not finite.
Evaluation Evaluate(const EvaluatedModel& model, const EvaluatedModel* reference,
                    std::span<const TokenWindow> windows,
                    const std::function<void(double share_done)>& progress = {});

}  // namespace nibble
