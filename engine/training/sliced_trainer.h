// A back end's Trainer as another thread sees it: each call waits while the engine does the work in
// slices between its steps.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "engine/backend/trainer.h"
#include "engine/engine.h"

namespace nibble::training {

class SlicedTrainer {
 public:
  // The engine must outlive this.
  SlicedTrainer(Engine& engine, const TrainerState& state, const TrainerOptions& options);
  SlicedTrainer(const SlicedTrainer&) = delete;
  SlicedTrainer& operator=(const SlicedTrainer&) = delete;
  ~SlicedTrainer();

  int max_rows() const { return max_rows_; }

  // The sum of their results, or nothing if `stop` came first.
  std::optional<PassResult> Run(std::vector<TrainingPass> passes, const std::stop_token& stop);

  double GradientNorm();
  void Update(const OptimizerStep& step);
  // Not in a slice: the copy is too large to hold up the steps for.
  TrainerState ReadState() { return trainer_->ReadState(); }

 private:
  void InOneSlice(const std::function<void(Backend&)>& work);
  void InSlices(const std::function<bool(Backend&, double)>& slice);

  Engine& engine_;
  std::unique_ptr<Trainer> trainer_;
  int max_rows_ = 0;
};

}  // namespace nibble::training
