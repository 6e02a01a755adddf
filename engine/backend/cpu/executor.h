// Runs a program's forward pass. It owns the packed weights, the activations and the KV cache.
#pragma once

#include <span>
#include <vector>

#include "engine/backend/backend.h"
#include "engine/backend/cpu/adapter_slots.h"
#include "engine/backend/cpu/lowering.h"
#include "engine/backend/cpu/sizing.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/linear.h"

namespace nibble::cpu {

class Executor {
 public:
  Executor(const Context& context, const Program& program, const BackendInfo& limits);
  ~Executor();

  // `last_samples` supplies the plan's pending tokens.
  void Forward(const StepPlan& plan, std::span<const SampleResult> last_samples);

  // Before the first step. Otherwise each page becomes resident in the step that first writes it.
  void MakeCacheResident();

  const PackedWeights& weights() const { return weights_; }
  AdapterSlots& adapters() { return adapters_; }

  // Of the last plan's logit_rows[index].
  const float* Logits(int index) const { return values_.back().Row(index); }

 private:
  // A dense array of one row a token.
  struct Rows {
    Rows(int max_rows, int row_width)
        : width(row_width), data(MapArray<float>(static_cast<size_t>(max_rows) * row_width)) {}
    float* Row(int row) const { return data.get() + static_cast<size_t>(row) * width; }

    int width;
    MappedArray<float> data;
  };

  struct RowPlace {
    int32_t token;
    int position;
    int first_table_entry;
  };

  void PlaceRows(std::span<const SampleResult> last_samples);
  float* RowOf(const LinearInput& input, int row) const;
  LayerCache CacheOf(const CacheSite& site) const;
  const std::vector<AttentionChunk>& ChunksOfLogitRows();
  void AddAdapters(const LinearStage& stage);

  void Run(const RowStage& stage);
  void Run(const LinearStage& stage);
  void Run(const AttentionStage& stage);
  void Run(const SelectStage& stage);

  void Apply(const EmbedRow& op, int row);
  void Apply(const NormOp& op, int row);
  void Apply(const RotaryOp& op, int row);
  void Apply(const GatedActivationOp& op, int row);
  void Apply(const AddOp& op, int row);
  void Apply(const GatherRow& op, int row);
  void Apply(const QuantizeRow& op, int row);
  void Apply(const AppendRow& op, int row);

  const Context context_;
  const PackedWeights weights_;
  const std::vector<Stage> stages_;
  const std::vector<ThreadPool::Stream> next_weights_;  // By stage: the first to be read after it.
  const std::vector<RotaryTable> rotary_tables_;
  const CacheLayout cache_layout_;
  const int num_pages_;

  std::vector<MappedArray<uint16_t>> caches_;  // By cache group.
  std::vector<Rows> values_;                   // By ValueId, the logits last.
  std::vector<Rows> turns_;                    // By rotary table.
  MappedArray<float> gathered_;
  MappedArray<ActivationBlock> blocks_;
  std::vector<Projection> projections_;
  std::vector<AttentionChunk> trimmed_chunks_;
  PagedAttention attention_;
  AdapterSlots adapters_;

  // The step in progress.
  const StepPlan* plan_ = nullptr;
  std::vector<RowPlace> places_;
  int num_rows_ = 0;
};

}  // namespace nibble::cpu
