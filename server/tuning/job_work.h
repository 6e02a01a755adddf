// The two stages of a job. Each is the Work of a Lane.
#pragma once

#include <stop_token>

#include "server/tuning/records.h"
#include "server/tuning/workshop.h"

namespace nibble::tuning {

// Reads its files as training will, settles its hyperparameters and queues it.
void ValidateJob(const Workshop& workshop, const JobRecord& job, const std::stop_token& stop);

// Trains it from where it last was, and publishes its checkpoints and its model.
void TrainJob(const Workshop& workshop, const JobRecord& queued, const std::stop_token& stop);

}  // namespace nibble::tuning
