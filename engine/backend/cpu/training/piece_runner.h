// Runs the pieces of a pass, forward and backward. It owns the activations and their gradients.
//
// Unlike serving, it multiplies floats. Rounding to 8 bits, in either direction alone, left the
// gradients of some of SmolLM2-360M's tensors at a cosine of 0.95 or less to the true ones.
//
// On the way back a value's gradient is that of the buffer which last stood for it. A step adds to
// the gradients of what it read, and clears that of what it wrote.
#pragma once

#include <vector>

#include "engine/backend/cpu/training/parameters.h"
#include "engine/backend/cpu/training/pieces.h"

namespace nibble::cpu {

class PieceRunner {
 public:
  // Takes options.max_rows as it is. The other arguments must outlive it.
  PieceRunner(const Context& context, const Tape& tape, const MemoryPlan& plan,
              const Parameters& parameters, const TrainerOptions& options);

  static size_t SizeBytes(const Tape& tape, const MemoryPlan& plan, int max_length, int max_rows);
  // The inverse: the most rows that fit, which may be none.
  static int64_t RowsWithin(int64_t bytes, const Tape& tape, const MemoryPlan& plan,
                            int max_length);

  void Begin(PassRows rows, float loss_scale);
  void Run(const Piece& piece);

  const PassRows& rows() const { return rows_; }
  const PassResult& result() const { return result_; }

 private:
  // An array of one row a token.
  struct Array {
    float* operator[](int row) const { return data + static_cast<size_t>(row) * width; }

    float* data;
    int width;
  };

  Array At(size_t place, int width) const { return {&memory_[place * num_rows_], width}; }
  Array Values(BufferId buffer) const { return At(plan_.buffers[buffer], tape_.Width(buffer)); }
  Array Gradients(BufferId buffer) const;
  Array Turns(int table) const;
  // Of the piece's step.
  BufferId Input(int index) const { return tape_.steps[piece_.step].in[index]; }
  LowRankTerm TermOf(const LinearStep& step) const;
  DenseAttentionParams AttentionOf(const AttentionStep& step) const;

  template <typename Body>
  void ForEachRow(const Body& body) const;
  void ClearOutGradients() const;
  void Project(const LinearStep& step, float* out) const;
  void ProjectBack(const LinearStep& step, const float* out_gradients) const;
  void Turn(int table, const float* turns, float* row, int width) const;

  void Forward(const StartStep& step) const;
  void Forward(const EmbedStep& step) const;
  void Forward(const NormStep& step) const;
  void Forward(const LinearStep& step) const;
  void Forward(const RotaryStep& step) const;
  void Forward(const AttentionStep& step);
  void Forward(const GatedStep& step) const;
  void Forward(const AddStep& step) const;
  void Forward(const SelectStep& step) const;
  void Forward(const LossStep& step);

  void Backward(const StartStep& /*step*/) const {}
  void Backward(const EmbedStep& /*step*/) const { ClearOutGradients(); }
  void Backward(const NormStep& step) const;
  void Backward(const LinearStep& step) const;
  void Backward(const RotaryStep& step) const;
  void Backward(const AttentionStep& step);
  void Backward(const GatedStep& step) const;
  void Backward(const AddStep& step) const;
  void Backward(const SelectStep& step) const;
  void Backward(const LossStep& step) const;

  const Context context_;
  const KernelTable& kernels_;
  const Tape& tape_;
  const MemoryPlan& plan_;
  const Parameters& parameters_;

  const MappedArray<float> memory_;
  // For one piece.
  const MappedArray<float> gathered_;
  const MappedArray<float> hidden_gradients_;
  const MappedArray<float> logits_;
  DenseAttention attention_;

  // The pass in progress.
  PassRows rows_;
  size_t num_rows_ = 0;  // That each array has room for.
  float loss_scale_ = 0;
  PassResult result_;
  Piece piece_ = {};
};

}  // namespace nibble::cpu
