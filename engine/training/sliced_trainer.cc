#include "engine/training/sliced_trainer.h"

#include <new>
#include <utility>

namespace nibble::training {

SlicedTrainer::SlicedTrainer(Engine& engine, const TrainerState& state,
                             const TrainerOptions& options)
    : engine_(engine) {
  try {
    InOneSlice([&](Backend& backend) {
      trainer_ = backend.MakeTrainer(state, options);
      max_rows_ = trainer_->max_rows();
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    throw Error(error.kind(), error.what(), "max_length");
  }
}

SlicedTrainer::~SlicedTrainer() {
  try {
    InOneSlice([this](Backend&) { trainer_.reset(); });
  } catch (const Error&) {
    trainer_.reset();  // The engine has ended, so no other thread uses its back end.
  }
}

std::optional<PassResult> SlicedTrainer::Run(std::vector<TrainingPass> passes,
                                             const std::stop_token& stop) {
  PassResult sum;
  size_t num_done = 0;
  bool has_begun = false;
  InSlices([&](Backend&, double seconds) {
    if (num_done == passes.size() || stop.stop_requested()) return true;
    if (!std::exchange(has_begun, true)) trainer_->Begin(std::move(passes[num_done]));
    if (!trainer_->Advance(seconds)) return false;
    const PassResult result = trainer_->Result();
    sum.loss += result.loss;
    sum.num_correct += result.num_correct;
    has_begun = false;
    return ++num_done == passes.size();
  });
  if (num_done < passes.size()) return std::nullopt;
  return sum;
}

double SlicedTrainer::GradientNorm() {
  double norm = 0;
  InOneSlice([&](Backend&) { norm = trainer_->GradientNorm(); });
  return norm;
}

void SlicedTrainer::Update(const OptimizerStep& step) {
  InOneSlice([&](Backend&) { trainer_->Update(step); });
}

void SlicedTrainer::InOneSlice(const std::function<void(Backend&)>& work) {
  InSlices([&work](Backend& backend, double /*seconds*/) {
    work(backend);
    return true;
  });
}

// The engine takes any exception but Error for a fault of its own, and ends.
void SlicedTrainer::InSlices(const std::function<bool(Backend&, double)>& slice) {
  engine_.RunInSlices([&slice](Backend& backend, double seconds) {
    try {
      return slice(backend, seconds);
    } catch (const std::bad_alloc&) {
      throw Error(ErrorKind::kInternal, "the host has no memory left for training");
    }
  });
}

}  // namespace nibble::training
