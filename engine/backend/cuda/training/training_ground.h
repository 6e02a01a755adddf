// What a CUDA back end keeps for training: the frozen model, cuBLAS, and the reserved memory.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/backend/backend.h"
#include "engine/backend/cuda/training/frozen_model.h"
#include "kernels/cuda/training/blas.h"

namespace nibble::cuda {

class TrainingGround {
 public:
  // `spare_bytes` is what it may share with the KV cache. The options ask for training.
  TrainingGround(const Program& program, const Placements& placements, const Queue& queue,
                 const BackendOptions& options, int64_t spare_bytes);

  int64_t bytes() const { return bytes_; }
  std::unique_ptr<Trainer> MakeTrainer(const TrainerState& state, const TrainerOptions& options);

 private:
  class DeviceTrainer;

  void WarmUp() const;

  Queue queue_;
  ModelMemory constants_;
  FrozenModel model_;
  Blas blas_;
  int64_t bytes_;
  DeviceArray<uint8_t> memory_;
};

}  // namespace nibble::cuda
