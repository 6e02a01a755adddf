// Turns a program into stages, each one parallel pass, by fusing neighbouring operations. Fusing
// changes no bit of any result.
#pragma once

#include <variant>
#include <vector>

#include "engine/model/program.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/packed_weights.h"

namespace nibble::cpu {

struct EmbedRow {
  const PackedMatrix* table;
  ValueId out;
  float scale;
};

// Copies a value, in the order of a matrix's columns, into the one buffer of gathered inputs.
struct GatherRow {
  ValueId in;
  std::vector<int32_t> order;
};

// What a LinearStage multiplies: a value, or the copy that a GatherRow has just made of it.
struct LinearInput {
  ValueId value;
  bool gathered = false;
};

// Rounds an input into the one buffer of int8 blocks, which the next LinearStage reads.
struct QuantizeRow {
  LinearInput in;
};

struct CacheSite {
  AttentionShape shape;
  int cache_group;
  int layer;  // Counts the program's attention operations.
};

struct AppendRow {
  CacheSite site;
  ValueId keys;
  ValueId values;
};

using RowOp = std::variant<EmbedRow, NormOp, RotaryOp, GatedActivationOp, AddOp, GatherRow,
                           QuantizeRow, AppendRow>;

// Operations that look at no other row, so one thread takes a row through all of them.
struct RowStage {
  std::vector<RowOp> ops;
};

struct PackedLinear {
  const PackedMatrix* weights = nullptr;
  std::vector<float> bias;
  int op = 0;  // An index into Program::ops, by which adapters know it.
};

inline Affine AffineOf(const PackedLinear& linear) {
  return {linear.weights, linear.bias.empty() ? nullptr : linear.bias.data()};
}

// See Projection.
struct LinearPart {
  PackedLinear linear;
  ValueId out = 0;
  bool adds_to_out = false;
  PackedLinear gate;
  Activation activation = Activation::kSilu;
};

struct LinearStage {
  LinearInput in;
  std::vector<LinearPart> parts;
};

struct AttentionStage {
  CacheSite site;
  ValueId queries;
  ValueId out;
  bool is_last;  // The SelectStage follows, so only the rows that it keeps need a result.
};

// Drops the rows whose logits are not wanted, as soon as no other row can depend on them.
struct SelectStage {
  std::vector<ValueId> live_values;
};

using Stage = std::variant<RowStage, LinearStage, AttentionStage, SelectStage>;

// The value, one past the program's own, that the last stage writes.
inline ValueId LogitsValue(const Program& program) {
  return static_cast<ValueId>(program.value_widths.size());
}

// Throws when the program breaks a rule of the CPU kernels, and names the rule.
void CheckSupported(const Program& program);

// From this operation on, no row depends on another, or on its token or position.
int FirstOpOfSelectedRows(const Program& program);

std::vector<const WeightSource*> WeightsInOrderOfUse(const Program& program);

// For each gate, the matrix whose results it gates.
PackedWeights::Partners GatedPairs(const Program& program);

// The stages point into `weights`, and keep nothing of `program`.
std::vector<Stage> Lower(const Program& program, const PackedWeights& weights);

}  // namespace nibble::cpu
