#include "engine/backend/cuda/training/pass_runner.h"

#include <algorithm>

#include "kernels/cuda/training/cross_entropy.h"

namespace nibble::cuda {
namespace {

// Expanding a weight takes about as long as multiplying it by this many rows.
constexpr int kRowsPerExpansion = 300;

bool IsAdapted(const Sublayer& sublayer, const std::vector<LoraPair>& pairs) {
  return BlocksOf(sublayer.opening, pairs).tail > 0 || BlocksOf(sublayer.closing, pairs).tail > 0;
}

}  // namespace

PassRunner::PassRunner(const PassContext& context, const TrainingPass& pass)
    : queue_(context.queue),
      blas_(context.blas),
      model_(context.model),
      size_(context.size),
      memory_(context.memory),
      num_rows_(pass.tokens.size()),
      num_sequences_(pass.lengths.size()),
      loss_scale_(pass.loss_scale) {
  PackInputs(pass);
  if (num_labelled_ > 0) PlanPieces();
}

void PassRunner::PackInputs(const TrainingPass& pass) {
  const auto next = [this] { return memory_.inputs + inputs_.size(); };
  inputs_ = pass.tokens;
  positions_ = next();
  for (const int length : pass.lengths) {
    for (int position = 0; position < length; ++position) inputs_.push_back(position);
    max_length_ = std::max(max_length_, length);
  }
  starts_ = next();
  inputs_.push_back(0);
  for (const int length : pass.lengths) inputs_.push_back(inputs_.back() + length);
  labelled_rows_ = next();
  for (int row = 0; row < num_rows_; ++row) {
    if (pass.labels[row] != kIgnoredLabel) inputs_.push_back(row);
  }
  labels_ = next();
  num_labelled_ = labels_ - labelled_rows_;
  std::ranges::remove_copy(pass.labels, std::back_inserter(inputs_), kIgnoredLabel);
}

void PassRunner::PlanPieces() {
  const int count = model_.sublayers.size();
  int first_adapted = count;
  pieces_.push_back({[this] { Start(); }, 0});
  for (int i = 0; i < count; ++i) {
    const Sublayer& sublayer = model_.sublayers[i];
    pieces_.push_back({[this, i] { Forward(i, /*again=*/false); }, WorkOf(sublayer)});
    if (IsAdapted(sublayer, size_.pairs)) first_adapted = std::min(first_adapted, i);
  }
  pieces_.push_back({[this, count] { NormResidual(count, /*again=*/false); }, 0});
  const double head_size = static_cast<double>(model_.vocab_size) * model_.hidden_size;
  for (int first = 0; first < num_labelled_; first += memory_.max_logit_rows) {
    const int rows = std::min(memory_.max_logit_rows, num_labelled_ - first);
    pieces_.push_back({[this, first] { Score(first); },
                       (loss_scale_ == 0 ? 1 : 2) * head_size * (rows + 2 * kRowsPerExpansion)});
  }
  if (loss_scale_ == 0) return;

  pieces_.push_back({[this] { StartBackward(); }, 0});
  for (int i = count - 1; i >= first_adapted; --i) {
    const double work = WorkOf(model_.sublayers[i]);
    if (size_.recomputes) pieces_.push_back({[this, i] { Forward(i, /*again=*/true); }, work});
    pieces_.push_back({[this, i] { Backward(i); }, 1.1 * work});
  }
}

double PassRunner::WorkOf(const Sublayer& sublayer) const {
  const double weights =
      static_cast<double>(model_.hidden_size) * (sublayer.opening.rows + sublayer.closing.cols);
  double work = weights * (num_rows_ + kRowsPerExpansion);
  if (const auto* attention = std::get_if<FrozenAttention>(&sublayer.mixer)) {
    // Between the two directions, and at half the rate of a plain product.
    const int window = attention->shape.window;
    const double keys = std::min(max_length_ / 2, window > 0 ? window : max_length_);
    work += 7 * keys * num_rows_ * attention->QueryCols();
  }
  return work;
}

void PassRunner::Start() const {
  Check(cudaMemcpyAsync(memory_.inputs, inputs_.data(), inputs_.size() * sizeof(int32_t),
                        cudaMemcpyHostToDevice, queue_.stream),
        "uploading a training pass");
  Check(cudaMemsetAsync(memory_.normed_gradient.data, 0,
                        sizeof(uint16_t) * num_rows_ * model_.hidden_size, queue_.stream),
        "clearing a gradient");
  Check(cudaMemsetAsync(memory_.residual_gradient, 0,
                        sizeof(float) * num_rows_ * model_.hidden_size, queue_.stream),
        "clearing a gradient");
  for (size_t table = 0; table < model_.rotary_tables.size(); ++table) {
    TurnParams turns = model_.rotary_tables[table];
    turns.positions = positions_;
    turns.num_rows = num_rows_;
    turns.turns = memory_.turns[table];
    ComputeTurns(queue_, turns);
  }
  EmbedParams embedding = model_.embedding;
  embedding.num_rows = num_rows_;
  embedding.tokens = memory_.inputs;
  embedding.out = memory_.embedded;
  Embed(queue_, embedding);
}

// The norm before a sublayer, or past the last one. The first time, it also makes its residual, by
// adding the sublayer before to that one's.
void PassRunner::NormResidual(int index, bool again) const {
  const bool last = index == std::ssize(model_.sublayers);
  const DenseNorm& norm = last ? model_.last_norm : model_.sublayers[index].norm;
  float* residual = last ? memory_.last_residual : memory_.saved[index].residual;
  const Matrix& out = last ? memory_.last_normed : memory_.saved[index].normed;
  if (again || index == 0) return NormForward(queue_, Over(norm, {}, residual), out, nullptr);
  NormForward(queue_, Over(norm, memory_.delta, memory_.saved[index - 1].residual), out, residual);
}

// `again` is for the way back, which needs the closing product only if a norm follows it.
void PassRunner::Forward(int index, bool again) const {
  const Sublayer& sublayer = model_.sublayers[index];
  const SavedRows& saved = memory_.saved[index];
  NormResidual(index, again);
  Project(sublayer.opening, saved.normed, &saved.opened);
  if (const auto* attention = std::get_if<FrozenAttention>(&sublayer.mixer)) {
    Mix(*attention, saved);
  } else {
    const Activation activation = std::get<Activation>(sublayer.mixer);
    GateForward(queue_, {num_rows_, sublayer.closing.cols, activation, saved.opened}, saved.mixed);
  }
  Project(sublayer.closing, saved.mixed, again && !sublayer.output_norm ? nullptr : &saved.closed);
  if (sublayer.output_norm && !again)
    NormForward(queue_, Over(*sublayer.output_norm, saved.closed), memory_.delta, nullptr);
}

template <typename Visit>
void PassRunner::ForEachPartOfHead(Visit visit) const {
  const size_t room = memory_.expanded_size / model_.hidden_size / kTileRows * kTileRows;
  ExpandParams part = model_.head;
  part.out = {memory_.expanded, model_.hidden_size};
  for (; part.first_row < model_.vocab_size; part.first_row += part.num_rows) {
    part.num_rows = std::min<size_t>(room, model_.vocab_size - part.first_row);
    ExpandWeights(queue_, part);
    visit(part.out, part.num_rows, part.first_row);
  }
}

// The loss of some of the labelled rows, and its gradient at the last norm's output.
void PassRunner::Score(int first) const {
  const int rows = std::min(memory_.max_logit_rows, num_labelled_ - first);
  const int hidden = model_.hidden_size;
  const Matrix& labelled = memory_.labelled;
  const Matrix& logits = memory_.logits;
  CopyRows(queue_, {rows, hidden, memory_.last_normed, labelled_rows_ + first, labelled});
  ForEachPartOfHead([&](const Matrix& head, int tokens, int first_token) {
    blas_.Multiply({{labelled}, Transposed(head), rows, tokens, hidden},
                   logits.From(0, first_token));
  });
  CrossEntropy(queue_, {.num_rows = rows,
                        .vocab_size = model_.vocab_size,
                        .logits = logits,
                        .labels = labels_ + first,
                        .scale = loss_scale_,
                        .gradients = loss_scale_ == 0 ? Matrix() : logits,
                        .losses = memory_.losses + first,
                        .correct = memory_.correct + first});
  if (loss_scale_ == 0) return;
  ForEachPartOfHead([&](const Matrix& head, int tokens, int first_token) {
    blas_.Multiply({{logits.From(0, first_token)}, {head}, rows, hidden, tokens}, labelled,
                   /*adds=*/first_token > 0);
  });
  CopyRows(queue_,
           {rows, hidden, labelled, nullptr, memory_.normed_gradient, labelled_rows_ + first});
}

// Here and after each sublayer, the residual's gradient is also the previous sublayer's output's.
void PassRunner::StartBackward() const {
  NormBackward(queue_, Over(model_.last_norm, {}, memory_.last_residual), memory_.normed_gradient,
               memory_.delta_gradient, memory_.residual_gradient);
}

void PassRunner::Backward(int index) const {
  const Sublayer& sublayer = model_.sublayers[index];
  const SavedRows& saved = memory_.saved[index];
  const Matrix& delta = memory_.delta_gradient;
  if (sublayer.output_norm)
    NormBackward(queue_, Over(*sublayer.output_norm, saved.closed), delta, delta, nullptr);
  ProjectBack(sublayer.closing, saved.mixed, delta, memory_.mixed_gradient);
  if (const auto* attention = std::get_if<FrozenAttention>(&sublayer.mixer)) {
    Unmix(*attention, saved);
  } else {
    const Activation activation = std::get<Activation>(sublayer.mixer);
    GateBackward(queue_, {num_rows_, sublayer.closing.cols, activation, saved.opened},
                 memory_.mixed_gradient, memory_.opened_gradient);
  }
  ProjectBack(sublayer.opening, saved.normed, memory_.opened_gradient, memory_.normed_gradient);
  NormBackward(queue_, Over(sublayer.norm, {}, saved.residual), memory_.normed_gradient, delta,
               memory_.residual_gradient);
}

void PassRunner::Mix(const FrozenAttention& attention, const SavedRows& saved) const {
  const int keys = attention.QueryCols();
  if (attention.norms_heads) {
    NormForward(queue_, Over(attention.query_norm, saved.opened), saved.heads, nullptr);
    NormForward(queue_, Over(attention.key_norm, saved.opened.From(0, keys)),
                saved.heads.From(0, keys), nullptr);
  }
  Turn(attention, saved.heads, /*back=*/false);
  AttendForward(queue_, Describe(attention, saved));
}

void PassRunner::Unmix(const FrozenAttention& attention, const SavedRows& saved) const {
  const Matrix& queries = memory_.opened_gradient;
  const Matrix keys = queries.From(0, attention.QueryCols());
  AttendBackward(queue_, Describe(attention, saved),
                 {memory_.mixed_gradient, queries, keys, keys.From(0, attention.KeyCols()),
                  memory_.attention_workspace});
  Turn(attention, queries, /*back=*/true);
  if (!attention.norms_heads) return;
  NormBackward(queue_, Over(attention.query_norm, saved.opened), queries, queries, nullptr);
  NormBackward(queue_, Over(attention.key_norm, saved.opened.From(0, attention.QueryCols())), keys,
               keys, nullptr);
}

DenseAttention PassRunner::Describe(const FrozenAttention& attention,
                                    const SavedRows& saved) const {
  return {.shape = attention.shape,
          .num_rows = num_rows_,
          .num_sequences = num_sequences_,
          .max_length = max_length_,
          .starts = starts_,
          .queries = saved.heads,
          .keys = saved.heads.From(0, attention.QueryCols()),
          .values = saved.opened.From(0, attention.QueryCols() + attention.KeyCols()),
          .out = saved.mixed,
          .log_sums = saved.log_sums};
}

void PassRunner::Turn(const FrozenAttention& attention, const Matrix& heads, bool back) const {
  const AttentionShape& shape = attention.shape;
  Rotate(queue_, {num_rows_, shape.num_heads + shape.num_kv_heads, shape.head_dim,
                  model_.rotary_tables[attention.rotary_table].num_frequencies,
                  memory_.turns[attention.rotary_table], heads, back});
}

DenseNorm PassRunner::Over(DenseNorm norm, const Matrix& in, const float* residual) const {
  norm.num_rows = num_rows_;
  norm.in = in;
  norm.residual = residual;
  return norm;
}

PassRunner::Expanded PassRunner::Expand(const FrozenProjection& projection,
                                        bool with_weights) const {
  const AdapterBlocks adapter = BlocksOf(projection, size_.pairs);
  const Matrix weights = {memory_.expanded, projection.cols + adapter.tail};
  for (ExpandParams matrix : projection.matrices) {
    matrix.out = weights;
    if (with_weights) ExpandWeights(queue_, matrix);
  }
  if (adapter.tail > 0) PlaceAdapter(queue_, adapter, memory_.values, weights);
  return {weights, adapter};
}

// Fills the tail of `in`, and then `out` if there is one.
void PassRunner::Project(const FrozenProjection& projection, const Matrix& in,
                         const Matrix* out) const {
  const auto [weights, adapter] = Expand(projection, out != nullptr);
  const int rows = projection.rows;
  const int cols = projection.cols;
  if (adapter.tail > 0) {
    blas_.Multiply({{in}, Transposed(weights.From(rows, 0)), num_rows_, adapter.tail, cols},
                   in.From(0, cols));
  }
  if (out == nullptr) return;
  blas_.Multiply({{in}, Transposed(weights), num_rows_, rows, cols + adapter.tail}, *out);
  if (projection.bias != nullptr) AddBias(queue_, num_rows_, rows, projection.bias, *out);
}

// From the output's gradient, those of the adapter and, in `result`, of the input.
void PassRunner::ProjectBack(const FrozenProjection& projection, const Matrix& in,
                             const Matrix& gradient, const Matrix& result) const {
  const auto [weights, adapter] = Expand(projection, /*with_weights=*/true);
  const int rows = projection.rows;
  const int cols = projection.cols;
  const int tail = adapter.tail;
  if (tail > 0) {
    const Matrix narrowed = gradient.From(0, rows);
    blas_.Multiply({{gradient}, {weights.From(0, cols)}, num_rows_, tail, rows}, narrowed);
    blas_.Multiply({Transposed(gradient), {in.From(0, cols)}, rows, tail, num_rows_},
                   memory_.b_gradient);
    blas_.Multiply({Transposed(narrowed), {in}, tail, cols, num_rows_}, memory_.a_gradient);
    CollectGradients(queue_, adapter, memory_.a_gradient, memory_.b_gradient, memory_.gradients);
  }
  blas_.Multiply({{gradient}, {weights}, num_rows_, cols, rows + tail}, result);
}

}  // namespace nibble::cuda
