// The seeded parts of training, which are the same on every machine, and the cutting of a batch
// into the passes that a trainer has room for.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/backend/trainer.h"
#include "engine/training/dataset.h"
#include "engine/training/hyperparameters.h"

namespace nibble::training {

// As PEFT starts one on every linear layer: A is uniform within 1 / sqrt(cols), and B is zero.
Adapter InitialAdapter(std::span<const LoraSite> sites, const Hyperparameters& hyperparameters);

// The examples' indices, in the order of one epoch.
std::vector<int> EpochOrder(int num_examples, uint64_t seed, int epoch);

struct Batch {
  std::vector<TrainingPass> passes;  // Forward only, until they are given a loss_scale.
  int64_t num_rows = 0;
  int64_t num_labels = 0;
};

// No sequence may have more than `max_rows`.
Batch MakeBatch(const Dataset& dataset, std::span<const int> examples, int max_rows);

}  // namespace nibble::training
