// The shapes that the CUDA kernels serve. It asks nothing of a device, so it is tested without one.
#pragma once

#include <stdexcept>
#include <string>
#include <variant>

#include "engine/base/error.h"
#include "engine/model/program.h"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

// Throws Error(kBadModel), naming the rule, unless the kernels can run `program`.
inline void CheckSupported(const Program& program) {
  for (const int width : program.value_widths) {
    if (width % 8 == 0) continue;
    throw Error(ErrorKind::kBadModel, "on a GPU, layer widths must be multiples of 8, and " +
                                          std::to_string(width) + " is not; use --device cpu");
  }
  for (const Op& op : program.ops) {
    const auto* embed = std::get_if<EmbedOp>(&op);
    if (embed != nullptr && !embed->table->input_order().empty()) {
      throw Error(ErrorKind::kBadModel, "the embedding table must not be stored in act-order");
    }
    try {
      if (const auto* attention = std::get_if<AttentionOp>(&op))
        CheckAttentionShape(attention->shape);
    } catch (const std::invalid_argument& broken_rule) {
      throw Error(ErrorKind::kBadModel, std::string(broken_rule.what()) + "; try --device cpu");
    }
  }
}

}  // namespace nibble::cuda
