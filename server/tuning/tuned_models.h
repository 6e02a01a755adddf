// The life of a tuned model or a checkpoint: its name, its folder, its record and its place among
// the models that are served.
#pragma once

#include <string>

#include "engine/model/adapter.h"
#include "server/tuning/records.h"
#include "server/tuning/workshop.h"

namespace nibble::tuning {

constexpr int kKeptCheckpoints = 3;  // Of a job, the newest; its final model is one of them.

// Keeps and serves the adapter as it is after `step`. After the last step that is the job's model,
// and the job has succeeded. Does nothing for a job that has ended, or for a step that it has seen.
void PublishModel(const Workshop& workshop, const JobRecord& job, int step, const Adapter& adapter);

// Serves those that were made for these weights.
void ServeStoredModels(const Workshop& workshop);

// A job's model takes the job's checkpoints with it. Returns whether there was such a model.
bool DeleteStoredModel(const Workshop& workshop, const std::string& name);

}  // namespace nibble::tuning
