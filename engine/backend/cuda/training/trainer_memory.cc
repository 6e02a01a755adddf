#include "engine/backend/cuda/training/trainer_memory.h"

#include <algorithm>
#include <string>

#include "engine/base/error.h"
#include "kernels/cuda/training/attention.h"

namespace nibble::cuda {
namespace {

// Tails are padded to what tensor cores take of a product's depth at a time.
constexpr int kTailStep = 64;
// A pass expands every layer twice. With this many rows that is a twentieth of its time on an H100,
// and a sublayer still fits a slice several times.
constexpr int kAmpleRows = 4096;

constexpr size_t PadTo(size_t count, size_t step) { return (count + step - 1) / step * step; }

struct Carver {
  template <typename T>
  T* Take(size_t count) {
    constexpr size_t kAlignment = 256;
    T* start = base == nullptr ? nullptr : reinterpret_cast<T*>(base + used);
    used += PadTo(count * sizeof(T), kAlignment);
    return start;
  }

  Matrix Rows(size_t rows, int cols) { return {Take<uint16_t>(rows * cols), cols}; }

  uint8_t* base;
  size_t used = 0;
};

// The largest of each kind, over all sublayers.
struct Extents {
  Extents(const FrozenModel& model, const TrainerSize& size)
      : expanded(size_t{kTileRows} * model.hidden_size) {
    for (const Sublayer& sublayer : model.sublayers) {
      opened = std::max(opened, sublayer.opening.rows);
      mixed = std::max(mixed, sublayer.closing.cols);
      for (const FrozenProjection* each : {&sublayer.opening, &sublayer.closing}) {
        const int own_tail = BlocksOf(*each, size.pairs).tail;
        tail = std::max(tail, own_tail);
        expanded = std::max(expanded,
                            static_cast<size_t>(each->rows + own_tail) * (each->cols + own_tail));
      }
      if (const auto* attention = std::get_if<FrozenAttention>(&sublayer.mixer)) {
        workspace = std::max(workspace, AttentionWorkspaceBytes(attention->shape, size.max_rows));
      }
    }
  }

  int opened = 0;
  int mixed = 0;
  int tail = 0;
  size_t expanded;
  size_t workspace = 0;
};

SavedRows CarveSaved(const Sublayer& sublayer, size_t rows, int tail, const Matrix& delta,
                     Carver& carver) {
  SavedRows saved = {};
  saved.normed = carver.Rows(rows, sublayer.opening.cols + tail);
  saved.heads = saved.opened = carver.Rows(rows, sublayer.opening.rows);
  if (const auto* attention = std::get_if<FrozenAttention>(&sublayer.mixer)) {
    if (attention->norms_heads)
      saved.heads = carver.Rows(rows, attention->QueryCols() + attention->KeyCols());
    saved.log_sums = carver.Take<float>(rows * attention->shape.num_heads);
  }
  saved.mixed = carver.Rows(rows, sublayer.closing.cols + tail);
  saved.closed = sublayer.output_norm ? carver.Rows(rows, sublayer.closing.rows) : delta;
  return saved;
}

size_t BytesFor(const FrozenModel& model, const TrainerSize& size) {
  return TrainerMemory(model, size, nullptr).bytes;
}

}  // namespace

AdapterBlocks BlocksOf(const FrozenProjection& projection, const std::vector<LoraPair>& pairs) {
  AdapterBlocks adapter = {.rows = projection.rows, .cols = projection.cols};
  AdapterBlocks::Block* block = adapter.blocks;
  for (const FrozenProjection::Site& site : projection.sites) {
    const LoraPair& pair = pairs[site.index];
    *block++ = {site.first_row, site.rows, adapter.tail, pair.rank, pair.scale, pair.a, pair.b};
    adapter.tail += pair.rank;
  }
  adapter.tail = PadTo(adapter.tail, kTailStep);
  return adapter;
}

TrainerMemory::TrainerMemory(const FrozenModel& model, const TrainerSize& size, void* base) {
  const Extents most(model, size);
  const size_t rows = size.max_rows;
  const int hidden = model.hidden_size;
  Carver carver = {static_cast<uint8_t*>(base)};
  values = carver.Take<float>(size.num_values);
  gradients = carver.Take<float>(size.num_values);
  moments = carver.Take<float>(size.optimizer == Optimizer::kAdamW ? 2 * size.num_values : 0);
  tensor_starts = carver.Take<int64_t>(2 * size.pairs.size() + 1);

  inputs = carver.Take<int32_t>(kInputsPerRow * rows + 1);
  for (const TurnParams& table : model.rotary_tables)
    turns.push_back(carver.Take<float2>(rows * (table.num_frequencies + table.num_still)));
  last_residual = carver.Take<float>(rows * hidden);
  last_normed = carver.Rows(rows, hidden);
  delta = carver.Rows(rows, hidden);

  expanded_size = most.expanded;
  expanded = carver.Take<uint16_t>(expanded_size);
  a_gradient = carver.Take<float>(static_cast<size_t>(most.tail) * std::max(hidden, most.mixed));
  b_gradient = carver.Take<float>(static_cast<size_t>(most.tail) * std::max(hidden, most.opened));

  max_logit_rows = std::min(size.max_rows, kMaxLogitRows);
  labelled = carver.Rows(max_logit_rows, hidden);
  logits = carver.Rows(max_logit_rows, PadTo(model.vocab_size, kTileRows));
  losses = carver.Take<float>(rows);
  correct = carver.Take<int32_t>(rows);

  residual_gradient = carver.Take<float>(rows * hidden);
  delta_gradient = carver.Rows(rows, hidden + most.tail);
  mixed_gradient = carver.Rows(rows, most.mixed);
  opened_gradient = carver.Rows(rows, most.opened + most.tail);
  normed_gradient = carver.Rows(rows, hidden);
  attention_workspace = carver.Take<uint8_t>(most.workspace);

  // Serving's embedding kernel also starts a norm, whose results go unused here.
  embedded.norm = {model.last_norm.gain, {nullptr, hidden}, carver.Take<SquareSum>(rows)};
  embedded.norm.scaled.data = carver.Take<uint16_t>(embedded.norm.scaled.Size(size.max_rows));

  std::vector<float*> residuals(model.sublayers.size());
  for (float*& residual : residuals) residual = carver.Take<float>(rows * hidden);
  embedded.residual = residuals[0];
  const size_t shared_start = carver.used;
  for (const Sublayer& sublayer : model.sublayers) {
    if (size.recomputes) carver.used = shared_start;
    saved.push_back(CarveSaved(sublayer, rows, most.tail, delta, carver));
    saved.back().residual = residuals[saved.size() - 1];
    bytes = std::max(bytes, carver.used);
  }
}

TrainerSize FitTrainer(const FrozenModel& model, const Adapter& adapter,
                       const TrainerOptions& options, size_t bytes) {
  TrainerSize size = {adapter.pairs, adapter.values.size(), options.optimizer, options.max_length,
                      options.recompute};
  size.recomputes = size.recomputes || BytesFor(model, size) > bytes;
  if (const size_t least = BytesFor(model, size); least > bytes) {
    throw Error(ErrorKind::kInvalidArgument,
                "training on sequences of " + std::to_string(options.max_length) +
                    " tokens needs " + std::to_string((least >> 20) + 1) +
                    " MiB of GPU memory, and " + std::to_string(bytes >> 20) + " MiB are reserved");
  }
  int fits = options.max_length;
  for (int most = std::min(options.max_rows, kAmpleRows); fits < most;) {
    size.max_rows = (fits + most + 1) / 2;
    if (BytesFor(model, size) <= bytes) {
      fits = size.max_rows;
    } else {
      most = size.max_rows - 1;
    }
  }
  size.max_rows = fits;
  return size;
}

size_t AmpleTrainerBytes(const FrozenModel& model, int rank, int max_length) {
  TrainerSize size = {.max_rows = kAmpleRows};
  for (const Sublayer& sublayer : model.sublayers) {
    for (const FrozenProjection* projection : {&sublayer.opening, &sublayer.closing}) {
      for (const FrozenProjection::Site& site : projection->sites) {
        size.pairs.push_back({.rank = rank});
        size.num_values += static_cast<size_t>(rank) * (site.rows + projection->cols);
      }
    }
  }
  const size_t without_recomputing = BytesFor(model, size);
  size.max_rows = max_length;
  size.recomputes = true;
  return std::max(without_recomputing, BytesFor(model, size));
}

}  // namespace nibble::cuda
