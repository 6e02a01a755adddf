// The seam for training: a back end's way of running an adapter forward and backward over its own
// frozen weights, a little at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/model/adapter.h"
#include "kernels/training.h"

namespace nibble {

// All that training changes, and so all that a checkpoint holds.
struct TrainerState {
  Adapter adapter;
  // AdamW's first moments, then its second, each laid out as adapter.values. Empty stands for
  // zeros.
  std::vector<float> moments;
};

struct TrainerOptions {
  Optimizer optimizer = Optimizer::kAdamW;
  int max_length = 0;  // Of the longest sequence.
  int max_rows = 0;    // The most that a pass would have use for; at least max_length.
  // Keep only each layer's input, and run the layer again on the way back, even if there is room.
  bool recompute = false;
};

// Whole sequences, end to end. Each starts at position 0 and sees no other.
struct TrainingPass {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;   // One a token: the token that should follow it, or kIgnoredLabel.
  std::vector<int32_t> lengths;  // One a sequence.
  // The gradient of loss_scale * PassResult::loss is added to the gradients. At 0 the pass only
  // goes forward.
  float loss_scale = 0;
};

// Sums over the rows that have a label.
struct PassResult {
  double loss = 0;      // Of cross-entropy, over the program's vocab_size.
  int num_correct = 0;  // Rows whose label has the largest logit.
};

// Lives in the memory that its back end reserved, and must not outlive it. It is called on the
// thread that runs the steps, between any two of them, also while one is in flight, and every call
// returns when its work is done. A value that is not finite is a result, never a fault.
class Trainer {
 public:
  virtual ~Trainer() = default;

  // For one pass. At least TrainerOptions::max_length.
  virtual int max_rows() const = 0;
  virtual bool recomputes() const = 0;

  // Does no work yet. A pass that was not finished is dropped, but may have added to the gradients.
  virtual void Begin(TrainingPass pass) = 0;
  // Runs as much of the pass as should take `seconds`, and at least its next piece. Returns whether
  // it is finished. How a pass is divided changes no result.
  virtual bool Advance(double seconds) = 0;
  virtual PassResult Result() const = 0;

  virtual double GradientNorm() = 0;
  // Changes the adapter, and clears the gradients.
  virtual void Update(const OptimizerStep& step) = 0;

  // These two copy much, so any thread may call them, as long as no other call is running.
  virtual std::vector<float> ReadGradients() = 0;  // Laid out as Adapter::values.
  virtual TrainerState ReadState() = 0;
};

}  // namespace nibble
