// Carries a step's plan to the device in one copy.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/backend/backend.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/linear/adapter_layout.h"

namespace nibble::cuda {

// The sizes that a step's launches depend on. They may exceed the plan's: the rest is padding.
struct StepShape {
  int num_rows = 0;
  int num_decode_chunks = 0;  // The leading chunks, which decode attention takes.
  // For each packed matrix, the most slices of any adapter in the step. Empty when it has none.
  std::vector<uint8_t> adapter_slices;
  int num_adapter_tiles = 0;  // Set by the uploader.

  // NOLINTNEXTLINE(modernize-use-nullptr): it objects to a 0 that the compiler itself writes.
  auto operator<=>(const StepShape&) const = default;
};

// A step as the kernels see it, in device memory. When every chunk is a decode chunk and every
// row's logits are wanted, the addresses depend on the shape alone, so a graph may keep them.
struct StepInputs {
  struct CacheGroup {
    const int32_t* slots = nullptr;
    const AttentionChunk* decode_chunks = nullptr;
    const PrefillTile* prefill_tiles = nullptr;
  };
  struct Tiles {
    const AdapterTile* data = nullptr;
    int count = 0;
  };

  StepShape shape;
  const int32_t* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* logit_rows = nullptr;  // Null when they are all the rows.
  int num_logit_rows = 0;
  int num_prefill_tiles = 0;
  std::vector<CacheGroup> groups;
  const int32_t* page_tables = nullptr;  // Of all groups.
  Tiles adapter_tiles;
  Tiles logit_adapter_tiles;  // Of the logit rows alone, numbered from 0.
};

int MaxPaddedAdapterTiles(const BackendInfo& limits);

class StepUploader {
 public:
  // `limits` bounds every plan and shape; `heads` is any layer's shape.
  StepUploader(const BackendInfo& limits, int num_groups, const AttentionShape& heads);

  // The step before the previous one must have completed, since its staging memory is reused.
  const StepInputs& Upload(const StepPlan& plan, const StepShape& shape, cudaStream_t stream);

 private:
  template <typename T>
  std::span<T> Claim(size_t count, const T*& device_address);
  void AddRows(const StepPlan& plan);
  void AddAdapters(const StepPlan& plan);
  StepInputs::Tiles AddAdapterTiles(std::span<const int32_t> slot_of_row);
  void AddGroup(const StepPlan& plan, int group, int table_offset,
                std::span<const PrefillTile> tiles);

  AttentionShape heads_;
  size_t capacity_words_;
  DeviceArray<int32_t> device_;
  std::array<PinnedArray<int32_t>, 2> staging_;  // The first is being filled.
  size_t used_words_ = 0;
  StepInputs inputs_;
};

}  // namespace nibble::cuda
