// A model as a flat list of plain operations. The decoder writes it once; each back end lowers it.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/weights.h"

namespace nibble {

// Names a buffer of one row a token: an index into Program::value_widths. Layers reuse values.
using ValueId = int;

// Two operations that hold the same pointer share one packed copy (a tied head).
using Weights = std::shared_ptr<const WeightSource>;

// out = scale * table[token]
struct EmbedOp {
  Weights table;
  ValueId out;
  float scale = 1;
};

// RMS norm over each run of gain.size() columns: the whole row, or each head. May be in place.
struct NormOp {
  ValueId in;
  ValueId out;
  std::vector<float> gain;
  float epsilon;
};

// out = weights * in + bias
struct LinearOp {
  std::string site;  // The checkpoint's name for the layer.
  ValueId in;
  ValueId out;
  Weights weights;
  std::vector<float> bias;  // Empty when there is none.
};

// In place: in every head, with n frequencies, columns i and i + n turn by
// position * frequencies[i] and grow by the table's amplitude.
struct RotaryOp {
  ValueId queries;
  ValueId keys;
  int table;  // An index into Program::rotary_tables.
};

// Appends keys and values to this operation's own cache, then attends over it.
struct AttentionOp {
  ValueId queries;
  ValueId keys;
  ValueId values;
  ValueId out;
  AttentionShape shape;
  int cache_group;  // An index into Program::cache_windows.
};

// out = activation(gate) * up
struct GatedActivationOp {
  ValueId gate;
  ValueId up;
  ValueId out;
  Activation activation;
};

// sum += addend
struct AddOp {
  ValueId sum;
  ValueId addend;
};

// The last operation: logits = head * in, for the rows that the step asks for.
struct LogitsOp {
  ValueId in;
  Weights head;
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, RotaryOp, AttentionOp, GatedActivationOp, AddOp,
                        LogitsOp>;

struct RotaryTable {
  std::vector<float> frequencies;  // In radians a position.
  float amplitude = 1;
  int unturned_cols = 0;  // At the end of each head. They stay as they are.

  int HeadDim() const { return 2 * static_cast<int>(frequencies.size()) + unturned_cols; }
};

struct Program {
  std::vector<Op> ops;
  std::vector<int> value_widths;
  std::vector<RotaryTable> rotary_tables;
  // Layers with one window (0: none) form a cache group, which has its own pages and page tables.
  std::vector<int> cache_windows;
  // Tokens that may be sampled. The embedding table and the head may have more rows.
  int vocab_size = 0;
  DType trained_type = DType::kBF16;  // What the checkpoint says that it computes in.
};

}  // namespace nibble
