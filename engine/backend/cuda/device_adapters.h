// The slots that hold LoRA adapters on the device, and the launches that apply them.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/backend/cuda/model_memory.h"
#include "engine/backend/cuda/placement.h"
#include "engine/backend/cuda/step_inputs.h"
#include "engine/model/adapter.h"
#include "kernels/cuda/linear/adapted.h"

namespace nibble::cuda {

class DeviceAdapters {
 public:
  // Takes the slots and all scratch space from `memory`. Of `limits` it reads the rows and slots.
  DeviceAdapters(const Program& program, const Placements& placements, const Queue& queue,
                 const BackendInfo& limits, int num_threads, ModelMemory& memory);

  // Converts the adapter on several threads, and copies it in the stream's order.
  void Load(int slot, const Adapter& adapter);

  // For StepShape::adapter_slices.
  std::vector<uint8_t> SlicesFor(const StepPlan& plan) const;

  // Comes before the launches of a step that has adapters.
  void BeginStep(const StepInputs& step) const;
  // `in` is the layer's input with its columns in the program's order.
  void Apply(const LinearParams& layer, const Activations& in, const StepInputs& step,
             const StepInputs::Tiles& tiles) const;

 private:
  // A packed matrix that holds linear layers of the program.
  struct Target {
    struct Part {
      int site;
      int first_row;  // Of the site's rows.
    };

    const PackedMatrix* matrix;
    JoinedShape shape;
    std::vector<Part> parts;
    std::vector<int32_t> source_rows;  // For each row, that of its part.

    size_t Bytes(int num_slices) const { return num_slices * shape.SliceSize() * sizeof(uint16_t); }
  };

  void AddPart(const Target::Part& part, const Placement& placement);
  std::vector<AdapterEntry> LayOut(const Adapter& adapter) const;
  void LoadTarget(int slot, const Adapter& adapter, const Target& target,
                  const AdapterEntry& entry) const;
  void CopyStaged(int slot, size_t offset_bytes, size_t bytes) const;

  Queue queue_;
  int num_threads_;
  int max_slices_;
  std::vector<Target> targets_;
  std::map<const uint8_t*, int> target_by_weights_;

  size_t slot_bytes_ = 0;
  uint8_t* slots_ = nullptr;
  std::vector<std::vector<AdapterEntry>> entries_;  // By slot; empty until it is loaded.
  PinnedArray<uint8_t> staging_;                    // The size of a slot.
  Event staging_free_ = MakeEvent();
  AdapterWorkspace workspace_;  // With signals for every target.
};

}  // namespace nibble::cuda
