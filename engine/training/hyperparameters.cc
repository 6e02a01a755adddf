#include "engine/training/hyperparameters.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "engine/base/error.h"

namespace nibble {
namespace {

constexpr int kMaxEpochs = 100;
constexpr int kMaxBatchSize = 1024;
constexpr int kDefaultRank = 8;
// Under the scale alpha / rank, the best learning rate hardly depends on the rank if alpha stays.
constexpr double kDefaultAlpha = 16;

void CheckCount(std::optional<int> value, int most, const std::string& field,
                const char* advice = "") {
  if (!value || (*value >= 1 && *value <= most)) return;
  throw Error(ErrorKind::kInvalidArgument,
              "`" + field + "` must be from 1 to " + std::to_string(most) + advice, field);
}

// The bound keeps the product of two within a float.
void CheckFactor(std::optional<double> value, const std::string& field) {
  if (!value || (*value > 0 && *value <= 1e12)) return;
  throw Error(ErrorKind::kInvalidArgument, "`" + field + "` must be above 0 and at most 1e12",
              field);
}

// Three, but a small file is repeated until it has given enough steps, and a large one needs fewer.
int ChooseEpochs(int64_t num_examples) {
  constexpr int64_t kFewestSeen = 200;
  constexpr int64_t kEnoughSeen = 30000;
  const int64_t needed = (kFewestSeen + num_examples - 1) / num_examples;
  if (needed > 3) return static_cast<int>(std::min<int64_t>(needed, 25));
  return static_cast<int>(std::clamp<int64_t>(kEnoughSeen / num_examples, 1, 3));
}

// Grows as the root of the data, so that the number of steps grows with it.
int ChooseBatchSize(int64_t num_examples) {
  const auto root = static_cast<unsigned>(std::sqrt(static_cast<double>(num_examples)) / 3);
  return static_cast<int>(std::clamp(std::bit_floor(root), 2U, 64U));
}

// Both optimizers move every value by about the rate, and an output sums the moves of a whole row,
// so the rate falls with the model's width: 1e-3 at 960 columns, and 2.3e-4 at 4,096.
double ChooseLearningRate(std::span<const LoraSite> sites) {
  constexpr int kNarrowWidth = 960;
  const int width = sites.empty() ? 0 : sites.front().cols;
  return 1e-3 * kNarrowWidth / std::max(width, kNarrowWidth);
}

}  // namespace

void CheckHyperparameters(const HyperparameterChoices& choices, int max_rank) {
  CheckCount(choices.n_epochs, kMaxEpochs, "n_epochs");
  CheckCount(choices.batch_size, kMaxBatchSize, "batch_size");
  CheckCount(choices.lora_rank, max_rank, "lora_rank", ", the server's --max-lora-rank");
  CheckFactor(choices.learning_rate, "learning_rate");
  CheckFactor(choices.learning_rate_multiplier, "learning_rate_multiplier");
  CheckFactor(choices.lora_alpha, "lora_alpha");
}

Hyperparameters ChooseHyperparameters(const HyperparameterChoices& choices, int max_rank,
                                      int64_t num_examples, std::span<const LoraSite> sites) {
  CheckHyperparameters(choices, max_rank);
  return {.n_epochs = choices.n_epochs.value_or(ChooseEpochs(num_examples)),
          .batch_size = choices.batch_size.value_or(ChooseBatchSize(num_examples)),
          .learning_rate = choices.learning_rate.value_or(ChooseLearningRate(sites)) *
                           choices.learning_rate_multiplier.value_or(1),
          .lora_rank = choices.lora_rank.value_or(std::min(kDefaultRank, max_rank)),
          .lora_alpha = choices.lora_alpha.value_or(kDefaultAlpha),
          .optimizer = choices.optimizer,
          .seed = choices.seed};
}

int StepsPerEpoch(const Hyperparameters& hyperparameters, int64_t num_examples) {
  return static_cast<int>((num_examples + hyperparameters.batch_size - 1) /
                          hyperparameters.batch_size);
}

// Up over the first twentieth, level, and down over the last half. No step has a rate of 0.
double ScheduledLearningRate(double peak, int step, int num_steps) {
  const double rise = step / std::clamp(num_steps / 20.0, 1.0, 100.0);
  const double fall = (num_steps + 1 - step) / (num_steps / 2.0);
  return peak * std::min({rise, 1.0, fall});
}

}  // namespace nibble
