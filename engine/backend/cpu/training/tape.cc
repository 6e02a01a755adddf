#include "engine/backend/cpu/training/tape.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace nibble::cpu {
namespace {

class TapeWriter {
 public:
  TapeWriter(const PackedWeights& weights, Tape& tape)
      : weights_(weights), tape_(tape), latest_(tape.value_widths.size()) {}

  void Write(const Program& program) {
    Emit(StartStep{}, {}, kNoValue);
    tape_.layer_starts = {0, 1};
    const int select_at = FirstOpOfSelectedRows(program);
    for (op_ = 0; op_ < std::ssize(program.ops); ++op_) {
      per_label_ = op_ >= select_at;
      std::visit([this](const auto& op) { Take(op); }, program.ops[op_]);
    }
    tape_.layer_starts.push_back(static_cast<int>(tape_.steps.size()));
  }

 private:
  void Take(const EmbedOp& op) {
    tape_.num_embeddings = std::min(tape_.num_embeddings, op.table->rows());
    Emit(EmbedStep{&weights_.Of(*op.table), op.scale}, {}, op.out);
  }

  void Take(const NormOp& op) { Emit(NormStep{op.gain, op.epsilon}, {op.in}, op.out); }
  void Take(const LinearOp& op) { Emit(LinearOf(*op.weights, op.bias), {op.in}, op.out); }
  void Take(const LogitsOp& op) { Emit(LossStep{LinearOf(*op.head, {})}, {op.in}, kNoValue); }

  void Take(const RotaryOp& op) {
    for (const ValueId value : {op.queries, op.keys}) Emit(RotaryStep{op.table}, {value}, value);
  }

  // A layer starts after the last sum before its attention.
  void Take(const AttentionOp& op) {
    if (after_sum_ > tape_.layer_starts.back()) tape_.layer_starts.push_back(after_sum_);
    tape_.max_heads = std::max(tape_.max_heads, op.shape.num_heads);
    tape_.causal = tape_.causal && op.shape.causal;
    Emit(AttentionStep{op.shape}, {op.queries, op.keys, op.values}, op.out);
  }

  void Take(const GatedActivationOp& op) {
    Emit(GatedStep{op.activation}, {op.gate, op.up}, op.out);
  }

  void Take(const AddOp& op) {
    Emit(AddStep{}, {op.sum, op.addend}, op.sum);
    after_sum_ = static_cast<int>(tape_.steps.size());
  }

  LinearStep LinearOf(const WeightSource& source, const std::vector<float>& bias) const {
    const std::span<const int32_t> order = source.input_order();
    return {{&weights_.Of(source), bias, op_}, {order.begin(), order.end()}};
  }

  void Emit(decltype(TapeStep::op) op, const std::vector<ValueId>& reads, ValueId out) {
    TapeStep step = {std::move(op), {}, out, per_label_};
    for (const ValueId value : reads) {
      if (per_label_ && !tape_.steps[latest_[value]].per_label) {
        Append({SelectStep{}, {latest_[value]}, value, true});
      }
      step.in.push_back(latest_[value]);
    }
    Append(std::move(step));
  }

  void Append(TapeStep step) {
    if (step.value != kNoValue) latest_[step.value] = static_cast<BufferId>(tape_.steps.size());
    tape_.steps.push_back(std::move(step));
  }

  const PackedWeights& weights_;
  Tape& tape_;
  std::vector<BufferId> latest_;  // By value.
  int op_ = 0;
  int after_sum_ = 0;
  bool per_label_ = false;
};

}  // namespace

Tape::Tape(const Program& program, const PackedWeights& weights)
    : sites(LoraSites(program)),
      value_widths(program.value_widths),
      rotary_tables(program.rotary_tables),
      vocab_size(program.vocab_size),
      num_embeddings(INT_MAX) {
  TapeWriter(weights, *this).Write(program);
}

}  // namespace nibble::cpu
