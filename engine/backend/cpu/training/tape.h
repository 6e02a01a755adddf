// A program as training runs it: unfused, and with a buffer of its own for each result, so that the
// list can be walked backward.
#pragma once

#include <variant>
#include <vector>

#include "engine/backend/cpu/lowering.h"
#include "engine/model/adapter.h"

namespace nibble::cpu {

// A buffer goes by the index of the step that writes it.
using BufferId = int;

// Readies a pass's rows for the other steps.
struct StartStep {};

struct EmbedStep {
  const PackedMatrix* table;
  float scale;
};

struct NormStep {
  std::vector<float> gain;
  float epsilon;
};

struct LinearStep {
  PackedLinear linear;
  std::vector<int32_t> input_order;
};

struct RotaryStep {
  int table;
};

// Reads queries, keys and values.
struct AttentionStep {
  AttentionShape shape;
};

// Reads the gate and what it multiplies.
struct GatedStep {
  Activation activation;
};

// Reads the sum and the addend.
struct AddStep {};

// Takes the row of each label, once no other row can depend on the rest.
struct SelectStep {};

struct LossStep {
  LinearStep head;
};

struct TapeStep {
  std::variant<StartStep, EmbedStep, NormStep, LinearStep, RotaryStep, AttentionStep, GatedStep,
               AddStep, SelectStep, LossStep>
      op;
  std::vector<BufferId> in;
  // The value that its buffer stands for, and whose gradient it shares. kNoValue if it has none.
  ValueId value;
  bool per_label = false;  // It has a row for each label, and not for each token.
};

constexpr ValueId kNoValue = -1;

struct Tape {
  // The steps point into `weights`, and keep nothing of `program`.
  Tape(const Program& program, const PackedWeights& weights);

  int Width(BufferId buffer) const {
    return steps[buffer].value == kNoValue ? 0 : value_widths[steps[buffer].value];
  }
  const PackedMatrix& head() const {
    return *std::get<LossStep>(steps.back().op).head.linear.weights;
  }

  std::vector<TapeStep> steps;
  // Each layer's first step, and then the number of steps. StartStep has one to itself.
  std::vector<int> layer_starts;
  std::vector<LoraSite> sites;
  std::vector<int> value_widths;
  std::vector<RotaryTable> rotary_tables;
  int vocab_size;
  int num_embeddings;
  int max_heads = 0;
  bool causal = true;
};

}  // namespace nibble::cpu
