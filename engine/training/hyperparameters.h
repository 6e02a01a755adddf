// The settings of a training run: those that a user may give, and how the rest are chosen.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/model/adapter.h"
#include "kernels/training.h"

namespace nibble {

// What is unset is "auto". Errors name the fields as they are spelled here.
struct HyperparameterChoices {
  std::optional<int> n_epochs;
  std::optional<int> batch_size;                   // In examples.
  std::optional<double> learning_rate;             // At the schedule's peak.
  std::optional<double> learning_rate_multiplier;  // Of that rate, whether given or chosen.
  std::optional<int> lora_rank;
  std::optional<double> lora_alpha;
  Optimizer optimizer = Optimizer::kAdamW;
  uint64_t seed = 0;
};

struct Hyperparameters {
  int n_epochs = 0;
  int batch_size = 0;
  double learning_rate = 0;  // With the multiplier in it.
  int lora_rank = 0;
  double lora_alpha = 0;
  Optimizer optimizer = Optimizer::kAdamW;
  uint64_t seed = 0;
};

// Needs no data. `max_rank` is the largest that can be served. Throws Error(kInvalidArgument).
void CheckHyperparameters(const HyperparameterChoices& choices, int max_rank);

// Checks them too. The same arguments always give the same result.
Hyperparameters ChooseHyperparameters(const HyperparameterChoices& choices, int max_rank,
                                      int64_t num_examples, std::span<const LoraSite> sites);

// An epoch's last batch may be short.
int StepsPerEpoch(const Hyperparameters& hyperparameters, int64_t num_examples);

// The rate of step `step`, from 1 to `num_steps`.
double ScheduledLearningRate(double peak, int step, int num_steps);

}  // namespace nibble
