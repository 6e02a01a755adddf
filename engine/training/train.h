// Trains an adapter on an engine that goes on serving, from the caller's thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <stop_token>

#include "engine/model/adapter.h"
#include "engine/training/dataset.h"
#include "engine/training/hyperparameters.h"

namespace nibble {

class Engine;

// Means over the tokens that are learned. Both are finite.
struct TrainingScore {
  double loss = 0;
  double accuracy = 0;
};

struct StepReport {
  int step = 0;  // From 1.
  int num_steps = 0;
  int epoch = 0;  // From 1.
  double learning_rate = 0;
  int64_t trained_tokens = 0;  // Since step 1.
  TrainingScore training;      // Of this step's batch, before its update.
  // With validation data: of one batch of it every few steps, and of all at an epoch's end.
  std::optional<TrainingScore> validation;
  std::optional<TrainingScore> full_validation;
};

struct TrainingTask {
  std::span<const LoraSite> sites;  // Of the engine's program.
  const Dataset* training = nullptr;
  const Dataset* validation = nullptr;  // May be absent.
  Hyperparameters hyperparameters;
  bool recompute = false;  // See TrainerOptions.

  // The run goes on from this file if it exists. It is replaced, atomically and durably, after each
  // epoch, once an interval, and on a stop. The caller removes it. Empty keeps no checkpoint.
  std::filesystem::path checkpoint_file;
  std::chrono::seconds checkpoint_interval{30};
  int checkpoint_steps = 0;  // If not 0, it is also replaced after every so many steps.

  // Each may be empty, and what they throw ends the run. They are called on the caller's thread
  // before the checkpoint is written, so after a crash some steps are reported again.
  std::function<void(const StepReport&)> on_step;
  std::function<void(const StepReport&, const Adapter&)> on_epoch;  // After its last on_step.
  std::function<void()> before_checkpoint;
};

// Returns the trained adapter, or nothing if `stop` came first, which it heeds within a slice. The
// engine must outlive the call, and runs one at a time. Throws Error: kInvalidArgument if training
// diverges or does not fit, kUnavailable if the engine ends, kInternal if the checkpoint cannot be
// read or written or the host's memory runs out.
std::optional<Adapter> Train(Engine& engine, const TrainingTask& task,
                             const std::stop_token& stop = {});

}  // namespace nibble
