#include "engine/backend/cpu/training/piece_runner.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/cross_entropy.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/rotary.h"

namespace nibble::cpu {
namespace {

// So that every array starts a cache line.
size_t PaddedRows(size_t rows) { return DivideUp<size_t>(rows, kPanelRows) * kPanelRows; }

size_t GatheredFloats(const Tape& tape) {
  return static_cast<size_t>(kMaxPieceRows) * std::ranges::max(tape.value_widths);
}

size_t HiddenFloats(const MemoryPlan& plan) { return kMaxPieceRows * plan.max_rank; }

size_t LogitFloats(const Tape& tape) {
  return static_cast<size_t>(kLossPieceRows) * tape.head().rows;
}

}  // namespace

PieceRunner::PieceRunner(const Context& context, const Tape& tape, const MemoryPlan& plan,
                         const Parameters& parameters, const TrainerOptions& options)
    : context_(context),
      kernels_(context.kernels),
      tape_(tape),
      plan_(plan),
      parameters_(parameters),
      memory_(MapArray<float>(plan.row_floats * PaddedRows(options.max_rows))),
      gathered_(MapArray<float>(GatheredFloats(tape))),
      hidden_gradients_(MapArray<float>(HiddenFloats(plan))),
      logits_(MapArray<float>(LogitFloats(tape))),
      attention_(context, tape.max_heads, options.max_length) {}

size_t PieceRunner::SizeBytes(const Tape& tape, const MemoryPlan& plan, int max_length,
                              int max_rows) {
  const size_t floats = plan.row_floats * PaddedRows(max_rows) + GatheredFloats(tape) +
                        HiddenFloats(plan) + LogitFloats(tape);
  return floats * sizeof(float) + DenseAttention::SizeBytes(tape.max_heads, max_length);
}

int64_t PieceRunner::RowsWithin(int64_t bytes, const Tape& tape, const MemoryPlan& plan,
                                int max_length) {
  const int64_t spare = bytes - static_cast<int64_t>(SizeBytes(tape, plan, max_length, 0));
  return std::max<int64_t>(spare, 0) / (plan.row_floats * sizeof(float) * kPanelRows) * kPanelRows;
}

void PieceRunner::Begin(PassRows rows, float loss_scale) {
  rows_ = std::move(rows);
  num_rows_ = PaddedRows(std::max(rows_.tokens.size(), rows_.labels.size()));
  loss_scale_ = loss_scale;
  result_ = {};
}

void PieceRunner::Run(const Piece& piece) {
  piece_ = piece;
  std::visit([this](const auto& op) { piece_.backward ? Backward(op) : Forward(op); },
             tape_.steps[piece.step].op);
}

PieceRunner::Array PieceRunner::Gradients(BufferId buffer) const {
  return At(plan_.gradients[tape_.steps[buffer].value], tape_.Width(buffer));
}

PieceRunner::Array PieceRunner::Turns(int table) const {
  return At(plan_.turns[table], 2 * tape_.rotary_tables[table].frequencies.size());
}

template <typename Body>
void PieceRunner::ForEachRow(const Body& body) const {
  constexpr int kRowsAtOnce = 4;
  context_.pool.ForRanges(piece_.rows.size(), kRowsAtOnce, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) body(piece_.rows.begin + i);
  });
}

void PieceRunner::ClearOutGradients() const {
  const Array gradients = Gradients(piece_.step);
  ForEachRow([&](int row) { std::fill_n(gradients[row], gradients.width, 0.F); });
}

void PieceRunner::Forward(const StartStep& /*step*/) const {
  ForEachRow([&](int row) {
    for (int i = 0; i < std::ssize(tape_.rotary_tables); ++i) {
      const RotaryTable& table = tape_.rotary_tables[i];
      ComputeTurns(table.frequencies, table.amplitude, rows_.positions[row], Turns(i)[row]);
    }
  });
  if (loss_scale_ == 0) return;
  // There may be more labels than tokens.
  const int end = piece_.rows.end < std::ssize(rows_.tokens) ? piece_.rows.end : num_rows_;
  context_.pool.ForEach(static_cast<int>(plan_.gradients.size()), [&](int value, int /*thread*/) {
    const Array gradients = At(plan_.gradients[value], tape_.value_widths[value]);
    std::fill(gradients[piece_.rows.begin], gradients[end], 0.F);
  });
}

void PieceRunner::Forward(const EmbedStep& step) const {
  const Array out = Values(piece_.step);
  ForEachRow([&](int row) {
    UnpackRow(*step.table, rows_.tokens[row], out[row]);
    kernels_.scale(out[row], step.scale, out.width, out[row]);
  });
}

void PieceRunner::Forward(const NormStep& step) const {
  const Array in = Values(Input(0));
  const Array out = Values(piece_.step);
  const int run = static_cast<int>(step.gain.size());
  ForEachRow([&](int row) {
    for (int col = 0; col < in.width; col += run) {
      kernels_.rms_norm(in[row] + col, step.gain.data(), step.epsilon, run, out[row] + col);
    }
  });
}

void PieceRunner::Backward(const NormStep& step) const {
  const Array in = Values(Input(0));
  const Array in_gradients = Gradients(Input(0));
  const Array out_gradients = Gradients(piece_.step);
  const int run = static_cast<int>(step.gain.size());
  ForEachRow([&](int row) {
    for (int col = 0; col < in.width; col += run) {
      kernels_.rms_norm_backward(in[row] + col, step.gain.data(), step.epsilon, run,
                                 out_gradients[row] + col, in_gradients[row] + col);
    }
  });
}

LowRankTerm PieceRunner::TermOf(const LinearStep& step) const {
  const LowRankFactors factors = parameters_.FactorsOf(step.linear.op);
  return {.factors = factors,
          .num_tokens = piece_.rows.size(),
          .hidden = At(plan_.hidden[piece_.step], factors.rank)[piece_.rows.begin]};
}

// `out` is that of the piece's first row.
void PieceRunner::Project(const LinearStep& step, float* out) const {
  const Array in = Values(Input(0));
  const int first = piece_.rows.begin;
  const float* ordered = in[first];
  if (!step.input_order.empty()) {
    const Array gathered = {gathered_.get(), in.width};
    ForEachRow([&](int row) {
      float* next = gathered[row - first];
      for (const int32_t col : step.input_order) *next++ = in[row][col];
    });
    ordered = gathered.data;
  }
  const LowRankTerm term = TermOf(step);
  Projection projection = {.affine = AffineOf(step.linear), .out = out};
  if (term.factors.rank > 0) projection.affine.terms = {&term, 1};
  ProjectDown(context_, projection.affine.terms, in[first]);
  Linear(context_, {&projection, 1}, {.values = ordered, .num_tokens = piece_.rows.size()});
}

void PieceRunner::ProjectBack(const LinearStep& step, const float* out_gradients) const {
  const int first = piece_.rows.begin;
  float* in_gradients = Input(0) >= plan_.first_adapted ? Gradients(Input(0))[first] : nullptr;
  if (const LowRankTerm term = TermOf(step); term.factors.rank > 0) {
    LowRankBackward(context_, term, Values(Input(0))[first],
                    {.out = out_gradients,
                     .hidden = hidden_gradients_.get(),
                     .factors = parameters_.GradientsOf(step.linear.op),
                     .in = in_gradients});
  }
  if (in_gradients == nullptr) return;
  LinearBackward(context_, {.weights = step.linear.weights,
                            .input_order = step.input_order,
                            .num_tokens = piece_.rows.size(),
                            .out_gradients = out_gradients,
                            .in_gradients = in_gradients});
}

void PieceRunner::Forward(const LinearStep& step) const {
  Project(step, Values(piece_.step)[piece_.rows.begin]);
}

void PieceRunner::Backward(const LinearStep& step) const {
  ProjectBack(step, Gradients(piece_.step)[piece_.rows.begin]);
  ClearOutGradients();
}

void PieceRunner::Turn(int table, const float* turns, float* row, int width) const {
  for (int col = 0; col < width; col += tape_.rotary_tables[table].HeadDim()) {
    kernels_.rotate(turns, Turns(table).width, row + col);
  }
}

void PieceRunner::Forward(const RotaryStep& step) const {
  const Array in = Values(Input(0));
  const Array out = Values(piece_.step);
  ForEachRow([&](int row) {
    if (in.data != out.data) std::copy_n(in[row], in.width, out[row]);
    Turn(step.table, Turns(step.table)[row], out[row], out.width);
  });
}

// A rotation's transpose turns the other way.
void PieceRunner::Backward(const RotaryStep& step) const {
  const Array turns = Turns(step.table);
  const Array gradients = Gradients(piece_.step);
  const int half = turns.width / 2;
  ForEachRow([&](int row) {
    float back[kMaxHeadDim];
    std::copy_n(turns[row], half, back);
    kernels_.scale(turns[row] + half, -1, half, back + half);
    Turn(step.table, back, gradients[row], gradients.width);
  });
}

DenseAttentionParams PieceRunner::AttentionOf(const AttentionStep& step) const {
  return {.shape = step.shape,
          .sequences = rows_.sequences,
          .arrays = {Values(Input(0)).data, Values(Input(1)).data, Values(Input(2)).data,
                     Values(piece_.step).data},
          .queries = piece_.rows};
}

void PieceRunner::Forward(const AttentionStep& step) { attention_.Forward(AttentionOf(step)); }

void PieceRunner::Backward(const AttentionStep& step) {
  attention_.Backward(AttentionOf(step), {Gradients(Input(0)).data, Gradients(Input(1)).data,
                                          Gradients(Input(2)).data, Gradients(piece_.step).data});
  ClearOutGradients();
}

void PieceRunner::Forward(const GatedStep& step) const {
  const Array out = Values(piece_.step);
  ForEachRow([&](int row) {
    kernels_.gated_activation(step.activation, Values(Input(0))[row], Values(Input(1))[row],
                              out.width, out[row]);
  });
}

void PieceRunner::Backward(const GatedStep& step) const {
  const Array out_gradients = Gradients(piece_.step);
  ForEachRow([&](int row) {
    kernels_.gated_activation_backward(
        step.activation, Values(Input(0))[row], Values(Input(1))[row], out_gradients.width,
        out_gradients[row], Gradients(Input(0))[row], Gradients(Input(1))[row]);
  });
}

void PieceRunner::Forward(const AddStep& /*step*/) const {
  const Array out = Values(piece_.step);
  ForEachRow([&](int row) {
    kernels_.add(Values(Input(0))[row], Values(Input(1))[row], out.width, out[row]);
  });
}

// The sum's gradient stays where it is.
void PieceRunner::Backward(const AddStep& /*step*/) const {
  const Array sum = Gradients(piece_.step);
  const Array addend = Gradients(Input(1));
  ForEachRow([&](int row) { kernels_.add(addend[row], sum[row], sum.width, addend[row]); });
}

void PieceRunner::Forward(const SelectStep& /*step*/) const {
  const Array in = Values(Input(0));
  const Array out = Values(piece_.step);
  ForEachRow([&](int label) { std::copy_n(in[rows_.label_rows[label]], in.width, out[label]); });
}

// Both gradients are in one array, so they go by way of the value's scratch space.
void PieceRunner::Backward(const SelectStep& /*step*/) const {
  const Array gradients = Gradients(piece_.step);
  const Array copy = At(plan_.scratch[tape_.steps[piece_.step].value], gradients.width);
  std::copy(gradients[0], gradients[piece_.rows.end], copy.data);
  ClearOutGradients();
  for (int label = 0; label < piece_.rows.end; ++label) {
    float* row = gradients[rows_.label_rows[label]];
    kernels_.add(row, copy[label], gradients.width, row);
  }
}

void PieceRunner::Forward(const LossStep& step) {
  Project(step.head, logits_.get());
  float losses[kLossPieceRows];
  int32_t correct[kLossPieceRows];
  CrossEntropy(context_, {.num_rows = piece_.rows.size(),
                          .vocab_size = tape_.vocab_size,
                          .row_stride = static_cast<size_t>(tape_.head().rows),
                          .logits = logits_.get(),
                          .labels = &rows_.labels[piece_.rows.begin],
                          .scale = loss_scale_,
                          .gradients = loss_scale_ != 0 ? logits_.get() : nullptr,
                          .losses = losses,
                          .correct = correct});
  for (int i = 0; i < piece_.rows.size(); ++i) {
    result_.loss += losses[i];
    result_.num_correct += correct[i];
  }
}

void PieceRunner::Backward(const LossStep& step) const {
  const Array gradients = {logits_.get(), tape_.head().rows};
  for (int i = 0; i < piece_.rows.size(); ++i) {
    std::fill(gradients[i] + tape_.vocab_size, gradients[i + 1], 0.F);
  }
  ProjectBack(step.head, gradients.data);
}

}  // namespace nibble::cpu
