// Decides which guesses are worth a row in a step.
#pragma once

#include <span>

#include "engine/backend/backend.h"
#include "engine/scheduler/step.h"

namespace nibble {

// Gives drafts to the parts of a step in which all decode, where the time that accepted drafts are
// expected to save exceeds what their rows cost.
void AddDrafts(std::span<StepPart> parts, const BackendInfo& backend);

}  // namespace nibble
