// The file from which a training run goes on as if it had not stopped: a line of JSON, and then the
// adapter's values and the optimizer's moments as little-endian floats.
#pragma once

#include <cstdint>
#include <filesystem>

#include "engine/backend/trainer.h"
#include "engine/training/train.h"

namespace nibble::training {

constexpr int kRunCheckpointVersion = 1;

// All else that a run needs follows from the step and the seed.
struct RunProgress {
  int step = 0;          // The updates that were made.
  bool reported = true;  // Whether the last was also validated and reported.
  TrainingScore score;   // Of the last step's batch.
  int64_t trained_tokens = 0;
  double first_loss = 0;
  int steps_astray = 0;  // The last steps in a row whose loss looked like divergence.
};

// Both use the task's checkpoint_file, and throw Error(kInternal).
void WriteRunCheckpoint(const TrainingTask& task, const RunProgress& progress,
                        const TrainerState& state);
// `state` comes with the task's initial adapter. The file must be whole, and of this task.
RunProgress ReadRunCheckpoint(const TrainingTask& task, TrainerState& state);

}  // namespace nibble::training
