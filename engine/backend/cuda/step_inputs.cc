#include "engine/backend/cuda/step_inputs.h"

#include <algorithm>
#include <numeric>

namespace nibble::cuda {
namespace {

// Every array starts at a multiple of 16 bytes.
constexpr size_t WordsFor(size_t bytes) { return (bytes + 15) / 16 * 4; }

// Each count has graphs of its own, while an empty tile takes a share of the blocks.
constexpr int PaddedTiles(int count) {
  const int step = count <= 4 ? 1 : (count <= 16 ? 2 : 4);
  return (count + step - 1) / step * step;
}

size_t MostWords(const BackendInfo& limits, int num_groups, const AttentionShape& heads) {
  const size_t rows = WordsFor(limits.max_step_tokens * sizeof(int32_t));
  const size_t chunks = WordsFor(limits.max_sequences * sizeof(AttentionChunk));
  const size_t tiles = WordsFor(
      MaxPrefillTiles(heads, limits.max_step_tokens, limits.max_sequences) * sizeof(PrefillTile));
  const size_t tables =
      WordsFor(limits.max_sequences * sizeof(int32_t) * (limits.max_context / kPageSize + 1));
  const size_t adapters = WordsFor(MaxPaddedAdapterTiles(limits) * sizeof(AdapterTile));
  return 3 * rows + 2 * adapters + num_groups * (rows + chunks + tiles + tables);
}

}  // namespace

int MaxPaddedAdapterTiles(const BackendInfo& limits) {
  return PaddedTiles(MaxAdapterTiles(limits.max_step_tokens, limits.max_adapters));
}

StepUploader::StepUploader(const BackendInfo& limits, int num_groups, const AttentionShape& heads)
    : heads_(heads),
      capacity_words_(MostWords(limits, num_groups, heads)),
      device_(MakeDeviceArray<int32_t>(capacity_words_)),
      staging_{MakePinnedArray<int32_t>(capacity_words_),
               MakePinnedArray<int32_t>(capacity_words_)} {
  inputs_.groups.resize(num_groups);
}

template <typename T>
std::span<T> StepUploader::Claim(size_t count, const T*& device_address) {
  const size_t start = used_words_;
  used_words_ += WordsFor(count * sizeof(T));
  if (used_words_ > capacity_words_) throw std::logic_error("a step exceeds the back end's limits");
  device_address = reinterpret_cast<const T*>(device_.get() + start);
  return {reinterpret_cast<T*>(staging_[0].get() + start), count};
}

const StepInputs& StepUploader::Upload(const StepPlan& plan, const StepShape& shape,
                                       cudaStream_t stream) {
  std::swap(staging_[0], staging_[1]);
  used_words_ = 0;
  inputs_.shape = shape;
  AddRows(plan);
  if (!shape.adapter_slices.empty()) AddAdapters(plan);

  const size_t num_decoding = std::min<size_t>(shape.num_decode_chunks, plan.chunks.size());
  const std::vector<PrefillTile> tiles =
      PlanPrefill(heads_, std::span(plan.chunks).subspan(num_decoding));
  inputs_.num_prefill_tiles = tiles.size();
  const size_t table_size = plan.page_tables[0].size();
  const int num_groups = inputs_.groups.size();
  for (int group = 0; group < num_groups; ++group) AddGroup(plan, group, group * table_size, tiles);

  // Last, because their size varies within one shape.
  auto tables = Claim(num_groups * table_size, inputs_.page_tables).begin();
  for (const std::vector<int32_t>& table : plan.page_tables) {
    tables = std::copy(table.begin(), table.end(), tables);
  }
  Check(cudaMemcpyAsync(device_.get(), staging_[0].get(), used_words_ * sizeof(int32_t),
                        cudaMemcpyHostToDevice, stream),
        "uploading a step");
  return inputs_;
}

void StepUploader::AddRows(const StepPlan& plan) {
  const std::span<int32_t> tokens = Claim(inputs_.shape.num_rows, inputs_.tokens);
  std::fill(std::copy(plan.tokens.begin(), plan.tokens.end(), tokens.begin()), tokens.end(), 0);

  const std::span<int32_t> positions = Claim(inputs_.shape.num_rows, inputs_.positions);
  std::fill(positions.begin(), positions.end(), 0);
  for (const AttentionChunk& chunk : plan.chunks) {
    const std::span<int32_t> own = positions.subspan(chunk.first_row, chunk.num_rows);
    std::iota(own.begin(), own.end(), chunk.num_keys - chunk.num_rows);
  }

  if (plan.logit_rows.size() == plan.tokens.size()) {
    inputs_.logit_rows = nullptr;
    inputs_.num_logit_rows = inputs_.shape.num_rows;
    return;
  }
  inputs_.num_logit_rows = plan.logit_rows.size();
  const std::span<int32_t> rows = Claim(plan.logit_rows.size(), inputs_.logit_rows);
  std::copy(plan.logit_rows.begin(), plan.logit_rows.end(), rows.begin());
}

void StepUploader::AddAdapters(const StepPlan& plan) {
  std::vector<int32_t> slots;
  for (size_t i = 0; i < plan.chunks.size(); ++i)
    slots.insert(slots.end(), plan.chunks[i].num_rows, plan.adapters[i]);
  inputs_.logit_adapter_tiles = inputs_.adapter_tiles = AddAdapterTiles(slots);
  inputs_.shape.num_adapter_tiles = inputs_.adapter_tiles.count;
  if (inputs_.logit_rows == nullptr) return;
  std::vector<int32_t> kept(plan.logit_rows.size());
  for (size_t i = 0; i < kept.size(); ++i) kept[i] = slots[plan.logit_rows[i]];
  inputs_.logit_adapter_tiles = AddAdapterTiles(kept);
}

StepInputs::Tiles StepUploader::AddAdapterTiles(std::span<const int32_t> slot_of_row) {
  std::vector<AdapterTile> planned = PlanAdapterTiles(slot_of_row);
  StepInputs::Tiles tiles = {.count = PaddedTiles(planned.size())};
  planned.resize(tiles.count);
  std::copy(planned.begin(), planned.end(), Claim(tiles.count, tiles.data).begin());
  return tiles;
}

void StepUploader::AddGroup(const StepPlan& plan, int group, int table_offset,
                            std::span<const PrefillTile> tiles) {
  StepInputs::CacheGroup& inputs = inputs_.groups[group];
  const std::span<int32_t> slots = Claim(inputs_.shape.num_rows, inputs.slots);
  std::fill(slots.begin(), slots.end(), -1);
  for (const AttentionChunk& chunk : plan.chunks) {
    const int32_t* table = plan.page_tables[group].data() + chunk.first_table_entry;
    for (int i = 0; i < chunk.num_rows; ++i) {
      const int position = chunk.num_keys - chunk.num_rows + i;
      slots[chunk.first_row + i] = table[position / kPageSize] * kPageSize + position % kPageSize;
    }
  }

  const std::span<AttentionChunk> chunks =
      Claim(inputs_.shape.num_decode_chunks, inputs.decode_chunks);
  for (size_t i = 0; i < chunks.size(); ++i) {
    chunks[i] = i < plan.chunks.size() ? plan.chunks[i] : AttentionChunk{};
    chunks[i].first_table_entry += table_offset;
  }
  const std::span<PrefillTile> own_tiles = Claim(tiles.size(), inputs.prefill_tiles);
  for (size_t i = 0; i < tiles.size(); ++i) {
    own_tiles[i] = tiles[i];
    own_tiles[i].chunk.first_table_entry += table_offset;
  }
}

}  // namespace nibble::cuda
