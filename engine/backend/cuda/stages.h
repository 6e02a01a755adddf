// Groups a program's operations into the runs that the CUDA kernels execute as one.
#pragma once

#include <variant>
#include <vector>

#include "engine/model/program.h"

namespace nibble::cuda {

struct EmbedStage {
  const EmbedOp* embed;
  const NormOp* norm;
};

struct AttentionStage {
  const LinearOp* queries;
  const LinearOp* keys;
  const LinearOp* values;
  const NormOp* query_norm;  // Both null, or neither.
  const NormOp* key_norm;
  const RotaryOp* rotary;
  const AttentionOp* attention;
};

struct ResidualStage {
  const LinearOp* linear;
  const NormOp* addend_norm;  // May be null.
  const AddOp* add;
  const NormOp* norm;
};

struct GatedStage {
  const LinearOp* gate;
  const LinearOp* up;
  const GatedActivationOp* activation;
};

struct LogitsStage {
  const LogitsOp* logits;
};

using Stage = std::variant<EmbedStage, AttentionStage, ResidualStage, GatedStage, LogitsStage>;

// The stages point into `program`. An operation that fits none of them throws.
std::vector<Stage> FuseStages(const Program& program);

}  // namespace nibble::cuda
