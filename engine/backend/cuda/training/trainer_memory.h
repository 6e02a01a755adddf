// How a trainer divides the memory that was reserved for it.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/backend/cuda/training/frozen_model.h"
#include "engine/backend/trainer.h"

namespace nibble::cuda {

// Where an adapter's pairs lie in a projection's tails; see kernels/cuda/training/expand.h.
AdapterBlocks BlocksOf(const FrozenProjection& projection, const std::vector<LoraPair>& pairs);

struct TrainerSize {
  std::vector<LoraPair> pairs;
  size_t num_values = 0;
  Optimizer optimizer = Optimizer::kAdamW;
  int max_rows = 0;
  bool recomputes = false;
};

// What a sublayer's way back needs of its way forward. A matrix that a projection reads, in either
// direction, has room for a tail behind its columns.
struct SavedRows {
  float* residual;  // All that a sublayer has to itself when it is recomputed.
  Matrix normed;
  Matrix opened;
  Matrix heads;  // Queries and keys as attention sees them; `opened` unless they are normalized.
  float* log_sums;
  Matrix mixed;
  Matrix closed;  // Before its output norm; `delta` if there is none.
};

struct TrainerMemory {
  // Logits are made for this many rows at a time. Each time the head is expanded twice, which on
  // an H100 takes half as long as its products with these rows.
  static constexpr int kMaxLogitRows = 1024;
  // Of `inputs`: tokens, positions, the rows with a label, their labels, and sequences' starts.
  static constexpr int kInputsPerRow = 5;

  // With a null `base` it only counts its bytes.
  TrainerMemory(const FrozenModel& model, const TrainerSize& size, void* base);

  size_t bytes = 0;
  float* values;
  float* gradients;
  float* moments;
  int64_t* tensor_starts;

  int32_t* inputs;
  std::vector<float2*> turns;  // By rotary table.
  ResidualOutput embedded;
  std::vector<SavedRows> saved;  // By sublayer.
  float* last_residual;
  Matrix last_normed;
  Matrix delta;

  uint16_t* expanded;
  size_t expanded_size;
  float* a_gradient;
  float* b_gradient;

  int max_logit_rows;
  Matrix labelled;  // The rows that logits are being made for, and then their gradients.
  Matrix logits;
  float* losses;
  int32_t* correct;

  float* residual_gradient;
  Matrix delta_gradient;
  Matrix mixed_gradient;
  Matrix opened_gradient;
  Matrix normed_gradient;
  void* attention_workspace;
};

// The most rows that fit, recomputing only if it is asked to or must. Throws if none will do.
TrainerSize FitTrainer(const FrozenModel& model, const Adapter& adapter,
                       const TrainerOptions& options, size_t bytes);

// What a trainer of this rank on every site has use for, with sequences up to `max_length`.
size_t AmpleTrainerBytes(const FrozenModel& model, int rank, int max_length);

}  // namespace nibble::cuda
