// The flags of `nibble serve` that concern fine-tuning, and what they do at start-up.
#pragma once

#include <filesystem>
#include <memory>

#include "server/cli/serve_flags.h"
#include "server/cli/served_model.h"
#include "server/tuning/store.h"
#include "server/tuning/tuner.h"

namespace nibble {

// `flags` must outlive `command`.
void AddTuningFlags(CLI::App& command, ServeFlags& flags);

// Before the model is fetched, so that a state folder which cannot be used is found at once. Also
// has the back end reserve memory. Null if fine-tuning is off.
std::unique_ptr<tuning::Store> PrepareTuning(ServeFlags& flags);

// `path` is where the model was loaded from. Null if `store` is.
std::unique_ptr<Tuner> StartTuner(tuning::Store* store, const ServeFlags& flags,
                                  const std::filesystem::path& path, const ServedModel& model,
                                  Service& service);

}  // namespace nibble
