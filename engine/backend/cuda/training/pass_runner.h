// Enqueues the pieces of one training pass: each sublayer forward, the loss, each sublayer
// backward.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "engine/backend/cuda/training/trainer_memory.h"
#include "kernels/cuda/training/attention.h"
#include "kernels/cuda/training/blas.h"

namespace nibble::cuda {

// What a trainer's passes share.
struct PassContext {
  Queue queue;
  const Blas& blas;
  const FrozenModel& model;
  const TrainerSize& size;
  const TrainerMemory& memory;
};

class PassRunner {
 public:
  struct Piece {
    std::function<void()> enqueue;
    double work;  // In multiply-adds; its time is roughly in proportion.
  };

  PassRunner(const PassContext& context, const TrainingPass& pass);
  PassRunner(const PassRunner&) = delete;
  PassRunner& operator=(const PassRunner&) = delete;

  // To be run in order.
  const std::vector<Piece>& pieces() const { return pieces_; }
  int num_labelled() const { return num_labelled_; }

 private:
  struct Expanded {
    Matrix weights;
    AdapterBlocks adapter;
  };

  void PackInputs(const TrainingPass& pass);
  void PlanPieces();
  double WorkOf(const Sublayer& sublayer) const;

  void Start() const;
  void NormResidual(int index, bool again) const;
  void Forward(int index, bool again) const;
  void Score(int first) const;
  void StartBackward() const;
  void Backward(int index) const;

  void Mix(const FrozenAttention& attention, const SavedRows& saved) const;
  void Unmix(const FrozenAttention& attention, const SavedRows& saved) const;
  DenseAttention Describe(const FrozenAttention& attention, const SavedRows& saved) const;
  void Turn(const FrozenAttention& attention, const Matrix& heads, bool back) const;
  DenseNorm Over(DenseNorm norm, const Matrix& in, const float* residual = nullptr) const;

  Expanded Expand(const FrozenProjection& projection, bool with_weights) const;
  void Project(const FrozenProjection& projection, const Matrix& in, const Matrix* out) const;
  void ProjectBack(const FrozenProjection& projection, const Matrix& in, const Matrix& gradient,
                   const Matrix& result) const;
  template <typename Visit>
  void ForEachPartOfHead(Visit visit) const;

  const Queue queue_;
  const Blas& blas_;
  const FrozenModel& model_;
  const TrainerSize& size_;
  const TrainerMemory& memory_;
  const int num_rows_;
  const int num_sequences_;
  const float loss_scale_;
  int max_length_ = 0;
  int num_labelled_ = 0;
  std::vector<Piece> pieces_;

  std::vector<int32_t> inputs_;  // As on the device, where these point.
  const int32_t* positions_ = nullptr;
  const int32_t* starts_ = nullptr;
  const int32_t* labelled_rows_ = nullptr;
  const int32_t* labels_ = nullptr;
};

}  // namespace nibble::cuda
