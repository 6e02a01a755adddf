// Training on the CPU, over the packed weights that serving uses.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/backend/cpu/training/tape.h"
#include "engine/backend/trainer.h"

namespace nibble::cpu {

// See Backend::MakeTrainer. The trainer maps at most `reserved_bytes`, and gives them back to the
// system when it is destroyed.
std::unique_ptr<Trainer> MakeCpuTrainer(const Context& context, const Tape& tape,
                                        int64_t reserved_bytes, const TrainerState& state,
                                        const TrainerOptions& options);

}  // namespace nibble::cpu
