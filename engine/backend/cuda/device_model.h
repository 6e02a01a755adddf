// A program lowered for the GPU: its packed weights, its buffers, and a list of launches.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/backend/cuda/joined_linear.h"
#include "engine/backend/cuda/step_inputs.h"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/linear/upload.h"

namespace nibble::cuda {

class DeviceModel {
 public:
  // Allocates everything but the KV cache, and uploads the weights. Of `limits` it reads the rows.
  DeviceModel(const Program& program, const Queue& queue, DType type, bool fp8_cache,
              const BackendInfo& limits, int num_threads);
  DeviceModel(const DeviceModel&) = delete;
  DeviceModel& operator=(const DeviceModel&) = delete;

  // What one page of every layer takes.
  size_t PageBytes() const;
  void AllocateCache(int num_pages);

  void Enqueue(const StepInputs& step) const;

  size_t weight_bytes() const { return weight_bytes_; }
  const float* logits() const { return logits_.data; }
  int logits_stride() const { return logits_.row_stride; }
  // Where the sampler leaves each row's token for the next step's embedding.
  int32_t* sampled_tokens() const { return sampled_tokens_; }

 private:
  // A value as linear layers read it. Its sums of squares are set if a norm wrote it.
  struct Operand {
    NormInput input;
    float epsilon = 0;
    float gain_scale = 1;
  };

  void Lower(const EmbedStage& stage);
  void Lower(const AttentionStage& stage);
  void Lower(const ResidualStage& stage);
  void Lower(const GatedStage& stage);
  void Lower(const LogitsStage& stage);

  void LowerProjection(const AttentionStage& stage, const KvCache& cache, void* queries);
  void LowerNarrowing(ValueId attended);
  const float2* LowerTurns(int table);
  ResidualOutput LowerNorm(const NormOp& norm);
  Activations WritePlain(ValueId value);
  // Completed by the caller with an output, and at each launch with the weights and the rows.
  LinearParams ReadBy(ValueId in, const std::vector<float>& bias);
  void AddLinear(const PackedMatrix& weights, const LinearParams& params);
  void LaunchLinear(LinearParams params, const PackedMatrix& weights, int num_rows) const;

  // Its memory is set once all matrices are known.
  const PackedMatrix& MatrixFor(const WeightSource& source);
  void LoadWeights(int num_threads);

  template <typename T>
  T* Allocate(size_t count);
  // Layers share one buffer for each value and size.
  template <typename T>
  T* BufferFor(ValueId value, size_t size);
  const float* Constant(const std::vector<float>& values);

  const Program* program_;  // Only while lowering.
  Queue queue_;
  DType type_;
  bool fp8_cache_;
  int max_rows_;
  int max_logit_rows_;
  std::vector<std::function<void(const StepInputs&)>> launches_;

  std::vector<DeviceArray<uint8_t>> allocations_;
  std::map<std::pair<ValueId, size_t>, void*> buffers_;
  std::map<ValueId, Operand> operands_;
  std::map<int, const float2*> turns_;
  std::deque<JoinedLinear> joined_;
  std::deque<WeightUpload> matrices_;
  std::deque<KvCache> caches_;
  size_t weight_bytes_ = 0;

  bool narrowed_ = false;  // Whether the launches being added see only the rows of the logits.
  std::span<float> residual_;
  int num_norms_ = 0;
  SquareSum* square_sums_;
  LinearWorkspace linear_workspace_;
  void* attention_workspace_;
  int32_t* sampled_tokens_;
  FloatOutput logits_;
};

}  // namespace nibble::cuda
