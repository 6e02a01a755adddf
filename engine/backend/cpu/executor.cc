#include "engine/backend/cpu/executor.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/rotary.h"

namespace nibble::cpu {
namespace {

// A row takes about as long as handing work to another thread does.
constexpr int kRowsPerClaim = 4;

int MostHeads(const Program& program) {
  int most = 0;
  for (const Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      most = std::max(most, attention->shape.num_heads);
    }
  }
  return most;
}

// Parts lie end to end, and the pool shares out their panels in that order. With tokens for several
// passes it does not and the hint is wasted, but such a step hardly waits for weights.
ThreadPool::Stream WeightStream(const LinearStage& stage, const PackedWeights& weights) {
  const LinearPart& first = stage.parts.front();
  const PackedMatrix* matrix =
      first.gate.weights != nullptr ? first.gate.weights : first.linear.weights;
  ThreadPool::Stream stream = {.readable = weights.From(*matrix), .stride = matrix->panel_stride};
  for (const LinearPart& part : stage.parts) {
    stream.count += DivideUp(part.linear.weights->rows, kPanelRows);
  }
  return stream;
}

std::vector<ThreadPool::Stream> NextWeights(const std::vector<Stage>& stages,
                                            const PackedWeights& weights) {
  std::vector<ThreadPool::Stream> next(stages.size());
  for (size_t i = stages.size() - 1; i > 0; --i) {
    const auto* linear = std::get_if<LinearStage>(&stages[i]);
    next[i - 1] = linear != nullptr ? WeightStream(*linear, weights) : next[i];
  }
  return next;
}

}  // namespace

Executor::Executor(const Context& context, const Program& program, const BackendInfo& limits)
    : context_(context),
      weights_(context.pool, WeightsInOrderOfUse(program), GatedPairs(program)),
      stages_(Lower(program, weights_)),
      next_weights_(NextWeights(stages_, weights_)),
      rotary_tables_(program.rotary_tables),
      cache_layout_(program),
      num_pages_(limits.num_pages),
      attention_(context, limits.max_step_tokens * MostHeads(program)),
      adapters_(context, program, limits),
      places_(limits.max_step_tokens) {
  const int max_rows = limits.max_step_tokens;
  for (const size_t page_stride : cache_layout_.page_strides) {
    caches_.push_back(MapArray<uint16_t>(page_stride * num_pages_));
  }
  for (const int width : program.value_widths) values_.emplace_back(max_rows, width);
  values_.emplace_back(limits.max_logit_rows, std::get<LogitsOp>(program.ops.back()).head->rows());
  for (const RotaryTable& table : rotary_tables_) {
    turns_.emplace_back(max_rows, 2 * table.frequencies.size());
  }
  const size_t widest = *std::max_element(program.value_widths.begin(), program.value_widths.end());
  gathered_ = MapArray<float>(widest * max_rows);
  blocks_ = MapArray<ActivationBlock>(widest / kBlockCols * max_rows);
  trimmed_chunks_.reserve(limits.max_sequences);
  projections_.reserve(values_.size());  // No two parts of a stage write one value.
}

Executor::~Executor() { context_.pool.ForgetStreams(); }

void Executor::MakeCacheResident() {
  for (size_t group = 0; group < caches_.size(); ++group) {
    const std::span cache(caches_[group].get(), cache_layout_.page_strides[group] * num_pages_);
    MakeResident(context_.pool, std::as_writable_bytes(cache));
  }
}

void Executor::Forward(const StepPlan& plan, std::span<const SampleResult> last_samples) {
  plan_ = &plan;
  num_rows_ = static_cast<int>(plan.tokens.size());
  PlaceRows(last_samples);
  adapters_.BeginStep(plan);
  for (size_t i = 0; i < stages_.size() && num_rows_ > 0; ++i) {
    if (!std::holds_alternative<RowStage>(stages_[i])) context_.pool.Expect(&next_weights_[i]);
    std::visit([this](const auto& stage) { Run(stage); }, stages_[i]);
  }
}

void Executor::PlaceRows(std::span<const SampleResult> last_samples) {
  for (const AttentionChunk& chunk : plan_->chunks) {
    for (int i = 0; i < chunk.num_rows; ++i) {
      int32_t token = plan_->tokens[chunk.first_row + i];
      if (token < 0) token = std::max(last_samples[PendingRow(token)].chosen.token, 0);
      places_[chunk.first_row + i] = {token, chunk.num_keys - chunk.num_rows + i,
                                      chunk.first_table_entry};
    }
  }
  for (size_t table = 0; table < turns_.size(); ++table) {
    for (int row = 0; row < num_rows_; ++row) {
      ComputeTurns(rotary_tables_[table].frequencies, rotary_tables_[table].amplitude,
                   places_[row].position, turns_[table].Row(row));
    }
  }
}

float* Executor::RowOf(const LinearInput& input, int row) const {
  const Rows& value = values_[input.value];
  return input.gathered ? &gathered_[static_cast<size_t>(row) * value.width] : value.Row(row);
}

LayerCache Executor::CacheOf(const CacheSite& site) const {
  return {caches_[site.cache_group].get() + cache_layout_.layer_offsets[site.layer],
          cache_layout_.page_strides[site.cache_group]};
}

// The plan's chunks, each from its first row whose logits are wanted.
const std::vector<AttentionChunk>& Executor::ChunksOfLogitRows() {
  trimmed_chunks_.clear();
  for (const AttentionChunk& chunk : plan_->chunks) {
    const auto first = std::ranges::lower_bound(plan_->logit_rows, chunk.first_row);
    const int end = chunk.first_row + chunk.num_rows;
    if (first == plan_->logit_rows.end() || *first >= end) continue;
    trimmed_chunks_.push_back({*first, end - *first, chunk.num_keys, chunk.first_table_entry});
  }
  return trimmed_chunks_;
}

// They read the value itself, and not a copy that was gathered for the weights.
void Executor::AddAdapters(const LinearStage& stage) {
  adapters_.BeginStage();
  for (size_t i = 0; i < stage.parts.size(); ++i) {
    const LinearPart& part = stage.parts[i];
    projections_[i].affine.terms = adapters_.AddTerms(part.linear.op);
    if (part.gate.weights != nullptr) projections_[i].gate.terms = adapters_.AddTerms(part.gate.op);
  }
  adapters_.ProjectDown(values_[stage.in.value].Row(0));
}

void Executor::Run(const RowStage& stage) {
  context_.pool.ForRanges(num_rows_, kRowsPerClaim, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      for (const RowOp& any : stage.ops) std::visit([&](const auto& op) { Apply(op, row); }, any);
    }
  });
}

void Executor::Run(const LinearStage& stage) {
  projections_.clear();
  for (const LinearPart& part : stage.parts) {
    projections_.push_back({.affine = AffineOf(part.linear),
                            .out = values_[part.out].Row(0),
                            .adds_to_out = part.adds_to_out,
                            .gate = AffineOf(part.gate),
                            .activation = part.activation});
  }
  if (adapters_.in_use()) AddAdapters(stage);
  Linear(context_, projections_, {RowOf(stage.in, 0), blocks_.get(), num_rows_});
}

void Executor::Run(const AttentionStage& stage) {
  attention_.Run({.shape = stage.site.shape,
                  .cache = CacheOf(stage.site),
                  .chunks = stage.is_last ? ChunksOfLogitRows() : plan_->chunks,
                  .page_tables = plan_->page_tables[stage.site.cache_group].data(),
                  .queries = values_[stage.queries].Row(0),
                  .out = values_[stage.out].Row(0)});
}

void Executor::Run(const SelectStage& stage) {
  num_rows_ = static_cast<int>(plan_->logit_rows.size());
  adapters_.KeepRows(plan_->logit_rows);
  for (const ValueId id : stage.live_values) {
    const Rows& value = values_[id];
    for (int row = 0; row < num_rows_; ++row) {
      std::memmove(value.Row(row), value.Row(plan_->logit_rows[row]), value.width * sizeof(float));
    }
  }
}

void Executor::Apply(const EmbedRow& op, int row) {
  float* out = values_[op.out].Row(row);
  UnpackRow(*op.table, places_[row].token, out);
  for (int col = 0; col < op.table->cols; ++col) out[col] *= op.scale;
}

void Executor::Apply(const NormOp& op, int row) {
  const int run = static_cast<int>(op.gain.size());
  for (int col = 0; col < values_[op.in].width; col += run) {
    context_.kernels.rms_norm(values_[op.in].Row(row) + col, op.gain.data(), op.epsilon, run,
                              values_[op.out].Row(row) + col);
  }
}

void Executor::Apply(const RotaryOp& op, int row) {
  const Rows& turns = turns_[op.table];
  for (const ValueId id : {op.queries, op.keys}) {
    for (int col = 0; col < values_[id].width; col += rotary_tables_[op.table].HeadDim()) {
      context_.kernels.rotate(turns.Row(row), turns.width, values_[id].Row(row) + col);
    }
  }
}

void Executor::Apply(const GatedActivationOp& op, int row) {
  const Rows& out = values_[op.out];
  context_.kernels.gated_activation(op.activation, values_[op.gate].Row(row),
                                    values_[op.up].Row(row), out.width, out.Row(row));
}

void Executor::Apply(const AddOp& op, int row) {
  const Rows& sum = values_[op.sum];
  context_.kernels.add(sum.Row(row), values_[op.addend].Row(row), sum.width, sum.Row(row));
}

void Executor::Apply(const GatherRow& op, int row) {
  const float* in = values_[op.in].Row(row);
  float* out = RowOf({op.in, /*gathered=*/true}, row);
  for (const int32_t col : op.order) *out++ = in[col];
}

void Executor::Apply(const QuantizeRow& op, int row) {
  const int num_blocks = values_[op.in.value].width / kBlockCols;
  context_.kernels.quantize(RowOf(op.in, row), num_blocks,
                            &blocks_[static_cast<size_t>(row) * num_blocks]);
}

void Executor::Apply(const AppendRow& op, int row) {
  const RowPlace& place = places_[row];
  const int32_t* table = &plan_->page_tables[op.site.cache_group][place.first_table_entry];
  AppendToCache(context_.kernels, op.site.shape, CacheOf(op.site), table, place.position,
                values_[op.keys].Row(row), values_[op.values].Row(row));
}

}  // namespace nibble::cpu
