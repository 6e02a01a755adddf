// A program lowered for the GPU: its packed weights, its buffers, and a list of launches.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/backend/cuda/device_adapters.h"
#include "engine/backend/cuda/joined_linear.h"
#include "engine/backend/cuda/model_memory.h"
#include "engine/backend/cuda/stages.h"
#include "engine/backend/cuda/step_inputs.h"
#include "kernels/cuda/linear/linear.h"

namespace nibble::cuda {

class DeviceModel {
 public:
  // Allocates everything but the KV cache, and uploads the weights. Of `limits` it reads the rows
  // and the adapters.
  DeviceModel(const Program& program, const Queue& queue, DType type, bool fp8_cache,
              const BackendInfo& limits, int num_threads);
  DeviceModel(const DeviceModel&) = delete;
  DeviceModel& operator=(const DeviceModel&) = delete;

  // What one page of every layer takes.
  size_t PageBytes() const;
  void AllocateCache(int num_pages);

  void Enqueue(const StepInputs& step) const;

  // Only if `limits` had slots for them.
  DeviceAdapters& adapters() { return adapters_.value(); }
  size_t weight_bytes() const { return weight_bytes_; }
  const Placements& placements() const { return placements_; }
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

  using OutputOf = std::function<LinearOutput(const StepInputs&)>;
  template <typename Params>
  using Completion = std::function<void(Params&, const StepInputs&)>;

  void Lower(const EmbedStage& stage);
  void Lower(const AttentionStage& stage);
  void Lower(const ResidualStage& stage);
  void Lower(const GatedStage& stage);
  void Lower(const LogitsStage& stage);

  void NotePlacements();
  void LowerProjection(const AttentionStage& stage, const KvCache& cache, void* queries);
  void LowerNarrowing(ValueId attended);
  const float2* LowerTurns(int table);
  ResidualOutput LowerNorm(const NormOp& norm);
  Activations WritePlain(ValueId value);

  // As few layers as hold the parts, end to end.
  std::vector<const JoinedLinear*> Join(const std::vector<JoinedLinear::Part>& parts);
  // Returns where their sums lie, side by side.
  const float* AddFloatLinears(ValueId in, const std::vector<const JoinedLinear*>& layers);
  void AddLinear(ValueId in, const WeightSource& weights, const std::vector<float>& bias,
                 const OutputOf& output);
  Activations InOrder(const Activations& in, std::span<const int32_t> order);
  // Each step sets the number of rows, and lets `complete` set what else was not known ahead.
  template <typename Params>
  void AddLaunch(void (*kernel)(const Queue&, const Params&), Params params,
                 std::type_identity_t<Completion<Params>> complete = nullptr);

  const Program* program_;  // Only while lowering.
  Queue queue_;
  DType type_;
  bool fp8_cache_;
  int max_rows_;
  int max_logit_rows_;
  std::vector<std::function<void(const StepInputs&)>> launches_;

  ModelMemory memory_;
  std::map<ValueId, Operand> operands_;
  std::map<int, const float2*> turns_;
  std::deque<JoinedLinear> joined_;
  std::deque<KvCache> caches_;
  Placements placements_;
  std::optional<DeviceAdapters> adapters_;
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
