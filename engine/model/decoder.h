// The decoder-only transformer that all served families share, written as a Program.
#pragma once

#include "engine/checkpoint/checkpoint.h"
#include "engine/model/config.h"
#include "engine/model/program.h"

namespace nibble {

// Takes the weights that `config` calls for out of `checkpoint`.
Program WriteDecoder(const ModelConfig& config, Checkpoint& checkpoint);

}  // namespace nibble
