#include "engine/backend/cpu/lowering.h"

#include <algorithm>
#include <string>
#include <utility>

#include "engine/base/error.h"
#include "kernels/cpu/attention.h"

namespace nibble::cpu {
namespace {

struct Operands {
  std::vector<ValueId> reads;
  std::vector<ValueId> overwrites;
};

struct OperandsOf {
  Operands operator()(const EmbedOp& op) const { return {{}, {op.out}}; }
  Operands operator()(const NormOp& op) const { return {{op.in}, {op.out}}; }
  Operands operator()(const LinearOp& op) const { return {{op.in}, {op.out}}; }
  Operands operator()(const RotaryOp& op) const { return {{op.queries, op.keys}, {}}; }
  Operands operator()(const GatedActivationOp& op) const { return {{op.gate, op.up}, {op.out}}; }
  Operands operator()(const AddOp& op) const { return {{op.sum, op.addend}, {}}; }
  Operands operator()(const LogitsOp& op) const { return {{op.in}, {}}; }
  Operands operator()(const AttentionOp& op) const {
    return {{op.queries, op.keys, op.values}, {op.out}};
  }
};

bool Contains(const std::vector<ValueId>& values, ValueId value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

// Whether an operation needs to know which token or position a row stands for.
bool NeedsEveryRow(const Op& op) {
  return std::holds_alternative<EmbedOp>(op) || std::holds_alternative<RotaryOp>(op) ||
         std::holds_alternative<AttentionOp>(op);
}

bool SameInput(const LinearOp& a, const LinearOp& b) {
  return a.in == b.in && std::ranges::equal(a.weights->input_order(), b.weights->input_order());
}

class Lowering {
 public:
  Lowering(const Program& program, const PackedWeights& weights)
      : program_(program), weights_(weights), select_at_(FirstOpOfSelectedRows(program)) {}

  std::vector<Stage> Run() && {
    const std::vector<Op>& ops = program_.ops;
    while (next_ < ops.size()) {
      if (next_ == select_at_) SelectRows();
      std::visit([this](const auto& op) { Take(op); }, ops[next_++]);
    }
    return std::move(stages_);
  }

 private:
  template <typename RowwiseOp>
  void Take(const RowwiseOp& op) {
    if (stages_.empty() || !std::holds_alternative<RowStage>(stages_.back())) {
      stages_.emplace_back(RowStage{});
    }
    std::get<RowStage>(stages_.back()).ops.emplace_back(op);
  }

  void Take(const EmbedOp& op) { Take(EmbedRow{&weights_.Of(*op.table), op.out, op.scale}); }

  void Take(const AttentionOp& op) {
    const CacheSite site = {op.shape, op.cache_group, num_layers_++};
    Take(AppendRow{site, op.keys, op.values});
    stages_.emplace_back(AttentionStage{site, op.queries, op.out, next_ == select_at_});
  }

  void Take(const LogitsOp& op) {
    Emit({InputFor(op.in, *op.head),
          {{.linear = {&weights_.Of(*op.head), {}, LastTaken()}, .out = LogitsValue(program_)}}});
  }

  // Takes every following linear of the same input, in the same order, with it.
  void Take(const LinearOp& first) {
    LinearStage stage = {InputFor(first.in, *first.weights), {PartFor(first)}};
    for (const LinearOp* op = Peek<LinearOp>();
         op != nullptr && SameInput(*op, first) && !Touches(stage, op->out);
         op = Peek<LinearOp>()) {
      ++next_;
      stage.parts.push_back(PartFor(*op));
    }
    FuseActivation(stage);
    FuseAdd(stage);
    Emit(std::move(stage));
  }

  LinearInput InputFor(ValueId value, const WeightSource& weights) {
    const std::span<const int32_t> order = weights.input_order();
    if (!order.empty()) Take(GatherRow{value, {order.begin(), order.end()}});
    return {value, !order.empty()};
  }

  void FuseActivation(LinearStage& stage) {
    const auto* op = Peek<GatedActivationOp>();
    if (op == nullptr || stage.parts.size() != 2 || op->out == stage.in.value) return;
    const LinearPart& gate = stage.parts[0];
    const LinearPart& up = stage.parts[1];
    if (gate.out != op->gate || up.out != op->up) return;
    if (IsLiveAt(next_ + 1, op->gate) || IsLiveAt(next_ + 1, op->up)) return;
    stage.parts = {
        {.linear = up.linear, .out = op->out, .gate = gate.linear, .activation = op->activation}};
    ++next_;
  }

  void FuseAdd(LinearStage& stage) {
    const auto* op = Peek<AddOp>();
    LinearPart& part = stage.parts.back();
    if (op == nullptr || op->addend != part.out) return;
    if (Touches(stage, op->sum) || IsLiveAt(next_ + 1, op->addend)) return;
    part.out = op->sum;
    part.adds_to_out = true;
    ++next_;
  }

  void Emit(LinearStage stage) {
    const auto is_quantized = [](const PackedLinear& linear) {
      return linear.weights != nullptr && linear.weights->format.quantized();
    };
    if (std::any_of(stage.parts.begin(), stage.parts.end(), [&](const LinearPart& part) {
          return is_quantized(part.linear) || is_quantized(part.gate);
        })) {
      Take(QuantizeRow{stage.in});
    }
    stages_.emplace_back(std::move(stage));
  }

  void SelectRows() {
    SelectStage stage;
    for (ValueId value = 0; value < LogitsValue(program_); ++value) {
      if (IsLiveAt(next_, value)) stage.live_values.push_back(value);
    }
    stages_.emplace_back(std::move(stage));
  }

  template <typename Kind>
  const Kind* Peek() const {
    return next_ < program_.ops.size() ? std::get_if<Kind>(&program_.ops[next_]) : nullptr;
  }

  int LastTaken() const { return static_cast<int>(next_) - 1; }

  LinearPart PartFor(const LinearOp& op) const {
    return {.linear = {&weights_.Of(*op.weights), op.bias, LastTaken()}, .out = op.out};
  }

  static bool Touches(const LinearStage& stage, ValueId value) {
    return value == stage.in.value ||
           std::any_of(stage.parts.begin(), stage.parts.end(),
                       [value](const LinearPart& part) { return part.out == value; });
  }

  // Whether what the value holds before operation `index` is ever read.
  bool IsLiveAt(size_t index, ValueId value) const {
    for (; index < program_.ops.size(); ++index) {
      const Operands operands = std::visit(OperandsOf{}, program_.ops[index]);
      if (Contains(operands.reads, value)) return true;
      if (Contains(operands.overwrites, value)) return false;
    }
    return false;
  }

  const Program& program_;
  const PackedWeights& weights_;
  const size_t select_at_;
  size_t next_ = 0;
  int num_layers_ = 0;
  std::vector<Stage> stages_;
};

}  // namespace

void CheckSupported(const Program& program) {
  if (program.ops.empty() || !std::holds_alternative<LogitsOp>(program.ops.back())) {
    throw Error(ErrorKind::kInternal, "a program must end with its logits");
  }
  for (const Op& op : program.ops) {
    const auto* attention = std::get_if<AttentionOp>(&op);
    if (attention != nullptr && !IsSupportedHeadDim(attention->shape.head_dim)) {
      throw Error(ErrorKind::kBadModel,
                  "the head size is " + std::to_string(attention->shape.head_dim) +
                      ", and on the CPU it must be a multiple of 32 up to 256");
    }
    const auto* embed = std::get_if<EmbedOp>(&op);
    if (embed != nullptr && !embed->table->input_order().empty()) {
      throw Error(ErrorKind::kBadModel, "the embedding table must not be stored in act-order");
    }
    const auto* linear = std::get_if<LinearOp>(&op);
    if (linear != nullptr && linear->in == linear->out) {
      throw Error(ErrorKind::kInternal, linear->site + " must not overwrite its own input");
    }
  }
  for (const WeightSource* weights : WeightsInOrderOfUse(program)) {
    if (HasPairedSteps(weights->format()) && weights->format().group_size != kBlockCols) {
      throw Error(ErrorKind::kInternal, "two-level weights with offsets must have groups of 32");
    }
  }
}

int FirstOpOfSelectedRows(const Program& program) {
  const std::vector<Op>& ops = program.ops;
  return static_cast<int>(ops.rend() - std::find_if(ops.rbegin(), ops.rend(), NeedsEveryRow));
}

std::vector<const WeightSource*> WeightsInOrderOfUse(const Program& program) {
  std::vector<const WeightSource*> sources;
  for (const Op& op : program.ops) {
    if (const auto* embed = std::get_if<EmbedOp>(&op)) sources.push_back(embed->table.get());
    if (const auto* linear = std::get_if<LinearOp>(&op)) sources.push_back(linear->weights.get());
    if (const auto* logits = std::get_if<LogitsOp>(&op)) sources.push_back(logits->head.get());
  }
  return sources;
}

PackedWeights::Partners GatedPairs(const Program& program) {
  PackedWeights::Partners pairs;
  for (size_t i = 2; i < program.ops.size(); ++i) {
    const auto* gate = std::get_if<LinearOp>(&program.ops[i - 2]);
    const auto* up = std::get_if<LinearOp>(&program.ops[i - 1]);
    if (gate != nullptr && up != nullptr && gate->weights != up->weights &&
        gate->weights->rows() == up->weights->rows() &&
        std::holds_alternative<GatedActivationOp>(program.ops[i])) {
      pairs[gate->weights.get()] = up->weights.get();
    }
  }
  return pairs;
}

std::vector<Stage> Lower(const Program& program, const PackedWeights& weights) {
  return Lowering(program, weights).Run();
}

}  // namespace nibble::cpu
