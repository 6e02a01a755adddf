#include "engine/backend/cuda/device_adapters.h"

#include <algorithm>
#include <atomic>
#include <future>

namespace nibble::cuda {

DeviceAdapters::DeviceAdapters(const Program& program, const Placements& placements,
                               const Queue& queue, const BackendInfo& limits, int num_threads,
                               ModelMemory& memory)
    : queue_(queue),
      num_threads_(num_threads),
      max_slices_(NumSlices(limits.max_adapter_rank)),
      entries_(limits.max_adapters) {
  const std::vector<LoraSite> sites = LoraSites(program);
  for (int site = 0; site < std::ssize(sites); ++site) {
    for (const LoraSite::Part& part : sites[site].parts) {
      const Weights& weights = std::get<LinearOp>(program.ops[part.op]).weights;
      AddPart({site, part.first_row}, placements.at(weights.get()));
    }
  }
  size_t widest = 0;
  for (const Target& target : targets_) {
    slot_bytes_ += sizeof(AdapterEntry) + target.Bytes(max_slices_);
    widest = std::max<size_t>(widest, target.shape.rows);
  }
  const int max_tiles = MaxPaddedAdapterTiles(limits);
  slots_ = memory.Allocate<uint8_t>(slot_bytes_ * limits.max_adapters);
  workspace_ = {
      memory.Allocate<float>(widest * limits.max_step_tokens),
      memory.Allocate<float>(AdapterWorkspace::NumPartials(queue, max_tiles, max_slices_)),
      memory.Allocate<int>(AdapterWorkspace::NumSignals(max_tiles) * targets_.size())};
  staging_ = MakePinnedArray<uint8_t>(slot_bytes_);
}

// A matrix's parts come in the order in which they were joined.
void DeviceAdapters::AddPart(const Target::Part& part, const Placement& placement) {
  const PackedMatrix& matrix = *placement.matrix;
  const auto [known, is_new] = target_by_weights_.try_emplace(matrix.data, targets_.size());
  if (is_new) {
    targets_.push_back(
        {&matrix, {matrix.rows, matrix.cols}, {}, std::vector<int32_t>(matrix.rows)});
  }
  Target& target = targets_[known->second];
  if (!is_new) {
    const int start = *std::min_element(placement.rows.begin(), placement.rows.end());
    target.shape.alternating = start == 1;
    target.shape.part_starts[target.shape.num_parts++ - 1] = start;
  }
  target.parts.push_back(part);
  for (int row = 0; row < std::ssize(placement.rows); ++row)
    target.source_rows[placement.rows[row]] = row;
}

void DeviceAdapters::Load(int slot, const Adapter& adapter) {
  const std::vector<AdapterEntry>& entries = entries_.at(slot) = LayOut(adapter);
  Check(cudaEventSynchronize(staging_free_.get()), "waiting for an adapter's copy");
  std::copy(entries.begin(), entries.end(), reinterpret_cast<AdapterEntry*>(staging_.get()));
  CopyStaged(slot, 0, entries.size() * sizeof(AdapterEntry));

  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < targets_.size(); i = next++)
      LoadTarget(slot, adapter, targets_[i], entries[i]);
  };
  std::vector<std::future<void>> helpers(num_threads_ - 1);
  // Where no thread can be started, this one does it all.
  for (std::future<void>& helper : helpers)
    helper = std::async(std::launch::async | std::launch::deferred, work);
  work();
  for (std::future<void>& helper : helpers) helper.get();
  Check(cudaEventRecord(staging_free_.get(), queue_.stream), "recording an event");
}

std::vector<AdapterEntry> DeviceAdapters::LayOut(const Adapter& adapter) const {
  std::vector<AdapterEntry> entries;
  size_t offset_bytes = targets_.size() * sizeof(AdapterEntry);
  for (const Target& target : targets_) {
    AdapterEntry& entry = entries.emplace_back();
    for (size_t i = 0; i < target.parts.size(); ++i) {
      const LoraPair& pair = adapter.pairs.at(target.parts[i].site);
      entry.num_slices = std::max(entry.num_slices, NumSlices(pair.rank));
      entry.scales[i] = pair.scale;
    }
    if (entry.num_slices > max_slices_) throw std::logic_error("an adapter exceeds its slot");
    entry.offset_bytes = offset_bytes;
    offset_bytes += target.Bytes(entry.num_slices);
  }
  return entries;
}

// Each matrix is copied as soon as it is ready, so that copying overlaps converting.
void DeviceAdapters::LoadTarget(int slot, const Adapter& adapter, const Target& target,
                                const AdapterEntry& entry) const {
  if (entry.num_slices == 0) return;
  std::vector<LoraFactors> factors;
  for (const Target::Part& part : target.parts) {
    const LoraPair& pair = adapter.pairs[part.site];
    const float* values = adapter.values.data();
    const size_t skipped = static_cast<size_t>(part.first_row) * pair.rank;
    factors.push_back({pair.rank, values + pair.a, values + pair.b + skipped});
  }
  PackAdapter(target.shape, target.source_rows, factors, target.matrix->type,
              reinterpret_cast<uint16_t*>(&staging_[entry.offset_bytes]));
  CopyStaged(slot, entry.offset_bytes, target.Bytes(entry.num_slices));
}

void DeviceAdapters::CopyStaged(int slot, size_t offset_bytes, size_t bytes) const {
  Check(cudaMemcpyAsync(slots_ + slot * slot_bytes_ + offset_bytes, &staging_[offset_bytes], bytes,
                        cudaMemcpyHostToDevice, queue_.stream),
        "copying an adapter");
}

std::vector<uint8_t> DeviceAdapters::SlicesFor(const StepPlan& plan) const {
  std::vector<uint8_t> slices;
  std::vector<bool> seen(entries_.size());
  for (const int32_t slot : plan.adapters) {
    if (slot == kNoAdapter || seen.at(slot)) continue;
    seen[slot] = true;
    slices.resize(targets_.size());
    for (size_t i = 0; i < entries_[slot].size(); ++i)
      slices[i] = std::max<int>(slices[i], entries_[slot][i].num_slices);
  }
  return slices;
}

void DeviceAdapters::BeginStep(const StepInputs& step) const {
  const size_t count = AdapterWorkspace::NumSignals(step.shape.num_adapter_tiles) * targets_.size();
  Check(cudaMemsetAsync(workspace_.signals, 0, count * sizeof(int), queue_.stream),
        "clearing signals");
}

void DeviceAdapters::Apply(const LinearParams& layer, const Activations& in, const StepInputs& step,
                           const StepInputs::Tiles& tiles) const {
  const auto known = target_by_weights_.find(layer.weights.data);
  if (known == target_by_weights_.end() || step.shape.adapter_slices[known->second] == 0)
    return Linear(queue_, layer);
  const int index = known->second;
  AdapterWorkspace workspace = workspace_;
  workspace.signals += AdapterWorkspace::NumSignals(step.shape.num_adapter_tiles) * index;
  AdaptedLinear(queue_, layer,
                {.shape = targets_[index].shape,
                 .in = in,
                 .slots = slots_,
                 .slot_bytes = slot_bytes_,
                 .entry = index,
                 .max_slices = step.shape.adapter_slices[index],
                 .tiles = tiles.data,
                 .num_tiles = tiles.count,
                 .workspace = workspace});
}

}  // namespace nibble::cuda
