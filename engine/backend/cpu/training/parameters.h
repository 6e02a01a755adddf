// The adapter that is being trained, with its gradients and its optimizer's state.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/backend/cpu/adapter_layout.h"
#include "engine/backend/trainer.h"
#include "kernels/cpu/memory.h"

namespace nibble::cpu {

class Parameters {
 public:
  Parameters(const Context& context, AdapterLayout layout, const TrainerState& state,
             Optimizer optimizer);

  static size_t SizeBytes(const AdapterLayout& layout, Optimizer optimizer);

  // `op` is an index into Program::ops.
  LowRankFactors FactorsOf(int op) const { return layout_.FactorsOf(op, values_); }
  LowRankFactors GradientsOf(int op) const { return layout_.FactorsOf(op, gradients_); }

  // As Trainer's.
  double GradientNorm() const;
  void Update(const OptimizerStep& step);
  std::vector<float> ReadGradients() const;
  TrainerState ReadState() const;

 private:
  void StepQpola(const OptimizerStep& step);
  template <typename Body>
  void ForEachPart(const Body& body) const;

  const Context context_;
  const AdapterLayout layout_;
  const std::vector<LoraPair> pairs_;
  const Optimizer optimizer_;
  const size_t count_;
  const MappedArray<float> memory_;
  float* const values_;
  float* const gradients_;
  float* const rest_;  // AdamW's two moments, or room for QPOLA's copies of one tensor.
};

}  // namespace nibble::cpu
