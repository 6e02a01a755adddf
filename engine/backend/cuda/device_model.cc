#include "engine/backend/cuda/device_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/backend/cuda/supported.h"
#include "kernels/cuda/rows.h"

namespace nibble::cuda {
namespace {

// Keys of the buffers that hold no value of the program.
constexpr int kSumsBuffer = -1;
constexpr int kReorderedBuffer = -2;  // Less the width: its padding must stay zero.

std::vector<float> InRotaryOrder(const std::vector<float>& gain, const RotaryTable& rotary) {
  std::vector<float> ordered(gain.size());
  for (int dim = 0; dim < std::ssize(gain); ++dim)
    ordered[dim] = gain[RotarySourceDim(dim, rotary)];
  return ordered;
}

// For an output that is the same in every step.
auto Always(const LinearOutput& out) {
  return [out](const StepInputs& /*step*/) { return out; };
}

}  // namespace

template <typename Params>
void DeviceModel::AddLaunch(void (*kernel)(const Queue&, const Params&), Params params,
                            std::type_identity_t<Completion<Params>> complete) {
  launches_.emplace_back([this, kernel, params, complete = std::move(complete),
                          narrowed = narrowed_](const StepInputs& step) mutable {
    params.num_rows = narrowed ? step.num_logit_rows : step.shape.num_rows;
    if (complete) complete(params, step);
    if (params.num_rows > 0) kernel(queue_, params);
  });
}

DeviceModel::DeviceModel(const Program& program, const Queue& queue, DType type, bool fp8_cache,
                         const BackendInfo& limits, int num_threads)
    : program_(&program),
      queue_(queue),
      type_(type),
      fp8_cache_(fp8_cache),
      max_rows_(limits.max_step_tokens),
      max_logit_rows_(limits.max_logit_rows) {
  CheckSupported(program);
  const std::vector<Stage> stages = FuseStages(program);
  // A stage has at most one norm.
  square_sums_ = memory_.Allocate<SquareSum>(stages.size() * max_rows_);
  linear_workspace_ = {
      memory_.Allocate<float>(size_t{LinearWorkspace::kMaxBlocks} * LinearWorkspace::kSumsPerBlock),
      memory_.Allocate<int>(LinearWorkspace::kMaxBlocks)};
  attention_workspace_ = memory_.Allocate<uint8_t>(DecodeWorkspaceBytes(queue));
  sampled_tokens_ = memory_.Allocate<int32_t>(max_logit_rows_);
  const AttentionStage* last_attention = nullptr;
  for (const Stage& stage : stages) {
    if (const auto* attention = std::get_if<AttentionStage>(&stage)) last_attention = attention;
  }
  for (const Stage& stage : stages) {
    std::visit([this](const auto& each) { Lower(each); }, stage);
    const auto* attention = std::get_if<AttentionStage>(&stage);
    if (attention != nullptr && attention == last_attention)
      LowerNarrowing(attention->attention->out);
  }
  weight_bytes_ = memory_.LoadWeights(num_threads);
  NotePlacements();
  if (limits.max_adapters > 0)
    adapters_.emplace(program, placements_, queue, limits, num_threads, memory_);
  joined_.clear();
  program_ = nullptr;
}

void DeviceModel::NotePlacements() {
  for (const JoinedLinear& joined : joined_)
    joined.Place(memory_.MatrixFor(joined, type_), placements_);
  const auto place_whole = [this](const Weights& weights) {
    Placement& placement = placements_[weights.get()];
    if (placement.matrix != nullptr) return;
    placement = {&memory_.MatrixFor(*weights, type_), std::vector<int32_t>(weights->rows())};
    std::iota(placement.rows.begin(), placement.rows.end(), 0);
  };
  for (const Op& op : program_->ops) {
    if (const auto* embed = std::get_if<EmbedOp>(&op)) place_whole(embed->table);
    if (const auto* linear = std::get_if<LinearOp>(&op)) place_whole(linear->weights);
    if (const auto* logits = std::get_if<LogitsOp>(&op)) place_whole(logits->head);
  }
}

size_t DeviceModel::PageBytes() const {
  size_t bytes = 0;
  for (const KvCache& cache : caches_) bytes += cache.PageBytes();
  return bytes;
}

void DeviceModel::AllocateCache(int num_pages) {
  auto* next = memory_.Allocate<uint8_t>(PageBytes() * num_pages);
  for (KvCache& cache : caches_) {
    cache.data = next;
    next += cache.PageBytes() * num_pages;
  }
}

void DeviceModel::Enqueue(const StepInputs& step) const {
  if (!step.shape.adapter_slices.empty()) adapters_->BeginStep(step);
  for (const auto& launch : launches_) launch(step);
}

void DeviceModel::Lower(const EmbedStage& stage) {
  for (int table = 0; table < std::ssize(program_->rotary_tables); ++table)
    turns_[table] = LowerTurns(table);
  const PackedMatrix* table = &memory_.MatrixFor(*stage.embed->table, type_);
  AddLaunch(Embed,
            {.sampled = sampled_tokens_,
             .out = LowerNorm(*stage.norm),
             .norm_stride = max_rows_,
             .scale = stage.embed->scale},
            [this, table](auto& params, const StepInputs& step) {
              params.table = *table;
              params.tokens = step.tokens;
              params.num_norms = num_norms_;
            });
}

void DeviceModel::Lower(const AttentionStage& stage) {
  const AttentionOp& op = *stage.attention;
  const KvCache* cache =
      &caches_.emplace_back(KvCache{nullptr, op.shape.num_kv_heads, op.shape.head_dim, fp8_cache_});
  void* queries = memory_.BufferFor<uint16_t>(
      op.queries, static_cast<size_t>(max_rows_) * program_->value_widths[op.queries]);
  LowerProjection(stage, *cache, queries);

  AttentionParams params = {.shape = op.shape,
                            .dtype = type_,
                            .fp8_cache = fp8_cache_,
                            .queries = queries,
                            .output = WritePlain(op.out)};
  launches_.emplace_back(
      [this, params, cache, group = op.cache_group](const StepInputs& step) mutable {
        params.cache = cache->data;
        params.page_tables = step.page_tables;
        const StepInputs::CacheGroup& inputs = step.groups[group];
        if (step.shape.num_decode_chunks > 0) {
          DecodeAttention(queue_, params, inputs.decode_chunks, step.shape.num_decode_chunks,
                          attention_workspace_);
        }
        if (step.num_prefill_tiles > 0) {
          PrefillAttention(queue_, params, inputs.prefill_tiles, step.num_prefill_tiles);
        }
      });
}

// The linear kernel turns and stores the heads itself, unless they are normalized first.
void DeviceModel::LowerProjection(const AttentionStage& stage, const KvCache& cache,
                                  void* queries) {
  const AttentionShape& shape = stage.attention->shape;
  const RotaryTable& rotary = program_->rotary_tables[stage.rotary->table];
  const auto destination = [&cache, queries, num_heads = shape.num_heads,
                            group = stage.attention->cache_group,
                            turns = turns_.at(stage.rotary->table)](const StepInputs& step) {
    return AttentionInput{queries, num_heads, cache, step.groups[group].slots, turns};
  };
  const std::vector<const JoinedLinear*> layers =
      Join({{stage.queries, &rotary}, {stage.keys, &rotary}, {stage.values}});
  if (stage.query_norm != nullptr) {
    const HeadNormParams norm = {
        .sums = AddFloatLinears(stage.queries->in, layers),
        .query_gain = memory_.Constant(InRotaryOrder(stage.query_norm->gain, rotary)),
        .key_gain = memory_.Constant(InRotaryOrder(stage.key_norm->gain, rotary)),
        .epsilon = stage.query_norm->epsilon,
        .type = type_};
    return AddLaunch(NormalizeHeads, norm, [destination](auto& params, const StepInputs& step) {
      params.out = destination(step);
    });
  }
  int first_head = 0;
  for (const JoinedLinear* layer : layers) {
    AddLinear(stage.queries->in, *layer, layer->Bias(),
              [destination, first_head](const StepInputs& step) {
                AttentionInput out = destination(step);
                out.first_head = first_head;
                return out;
              });
    first_head += layer->rows() / shape.head_dim;
  }
}

void DeviceModel::Lower(const ResidualStage& stage) {
  const LinearOp& op = *stage.linear;
  if (stage.addend_norm == nullptr)
    return AddLinear(op.in, *op.weights, op.bias, Always(LowerNorm(*stage.norm)));
  AddLaunch(AddNormalized, {.sums = AddFloatLinears(op.in, Join({{&op}})),
                            .gain = memory_.Constant(stage.addend_norm->gain),
                            .epsilon = stage.addend_norm->epsilon,
                            .type = type_,
                            .out = LowerNorm(*stage.norm)});
}

void DeviceModel::Lower(const GatedStage& stage) {
  const std::vector<JoinedLinear::Part> parts = {{stage.gate}, {stage.up}};
  const GatedOutput out = {WritePlain(stage.activation->out), stage.activation->activation};
  if (CanJoin(*stage.gate, *stage.up)) {
    const JoinedLinear& joined = joined_.emplace_back(parts, JoinedLinear::Order::kAlternating);
    return AddLinear(stage.gate->in, joined, joined.Bias(), Always(out));
  }
  AddLaunch(Gate,
            {.sums = AddFloatLinears(stage.gate->in, Join(parts)), .type = type_, .out = out});
}

void DeviceModel::Lower(const LogitsStage& stage) {
  const WeightSource& head = *stage.logits->head;
  logits_.row_stride = (head.rows() + 7) / 8 * 8;
  logits_.data = memory_.Allocate<float>(static_cast<size_t>(max_logit_rows_) * logits_.row_stride);
  AddLinear(stage.logits->in, head, {}, Always(logits_));
}

// After the last attention no row affects another, so only those whose logits are wanted go on.
void DeviceModel::LowerNarrowing(ValueId attended) {
  KeepRowsParams params = {.activations = operands_.at(attended).input.scaled,
                           .residual = residual_.data(),
                           .residual_cols = static_cast<int>(residual_.size() / max_rows_)};
  launches_.emplace_back([this, params](const StepInputs& step) mutable {
    params.rows = step.logit_rows;
    params.num_rows = step.num_logit_rows;
    if (params.rows != nullptr && params.num_rows > 0) KeepRows(queue_, params);
  });
  narrowed_ = true;
}

const float2* DeviceModel::LowerTurns(int table) {
  const RotaryTable& rotary = program_->rotary_tables[table];
  const TurnParams turns = {.frequencies = memory_.Constant(rotary.frequencies),
                            .num_frequencies = static_cast<int>(rotary.frequencies.size()),
                            .turns = memory_.Allocate<float2>(max_rows_ * rotary.HeadDim() / 2),
                            .amplitude = rotary.amplitude,
                            .num_still = rotary.unturned_cols / 2};
  AddLaunch(ComputeTurns, turns,
            [](auto& params, const StepInputs& step) { params.positions = step.positions; });
  return turns.turns;
}

ResidualOutput DeviceModel::LowerNorm(const NormOp& norm) {
  // The residual times the gain is stored before it is normalized. With a gain of at most 1 that
  // overflows fp16 only where the residual itself would.
  std::vector<float> gain = norm.gain;
  float gain_scale = 1;
  for (const float each : gain) {
    while (gain_scale < std::abs(each)) gain_scale *= 2;
  }
  for (float& each : gain) each /= gain_scale;
  const NormInput input = {memory_.Constant(gain), WritePlain(norm.out),
                           square_sums_ + static_cast<size_t>(num_norms_++) * max_rows_};
  operands_[norm.out] = {input, norm.epsilon, gain_scale};
  const size_t size = max_rows_ * norm.gain.size();
  residual_ = {memory_.BufferFor<float>(norm.in, size), size};
  return {residual_.data(), input};
}

Activations DeviceModel::WritePlain(ValueId value) {
  Activations activations = {nullptr, program_->value_widths[value]};
  activations.data = memory_.BufferFor<uint16_t>(value, activations.Size(max_rows_));
  operands_[value] = {.input = {.scaled = activations}};
  return activations;
}

std::vector<const JoinedLinear*> DeviceModel::Join(const std::vector<JoinedLinear::Part>& parts) {
  std::vector<const JoinedLinear*> layers;
  for (auto begin = parts.begin(), end = begin; begin != parts.end(); begin = end) {
    while (end != parts.end() && CanJoin(*begin->linear, *end->linear)) ++end;
    layers.push_back(
        &joined_.emplace_back(std::vector(begin, end), JoinedLinear::Order::kEndToEnd));
  }
  return layers;
}

const float* DeviceModel::AddFloatLinears(ValueId in,
                                          const std::vector<const JoinedLinear*>& layers) {
  int width = 0;
  for (const JoinedLinear* layer : layers) width += layer->rows();
  auto* sums = memory_.BufferFor<float>(kSumsBuffer, static_cast<size_t>(max_rows_) * width);
  FloatOutput out = {sums, width};
  for (const JoinedLinear* layer : layers) {
    AddLinear(in, *layer, layer->Bias(), Always(out));
    out.data += layer->rows();
  }
  return sums;
}

void DeviceModel::AddLinear(ValueId in, const WeightSource& weights, const std::vector<float>& bias,
                            const OutputOf& output) {
  const Operand& operand = operands_.at(in);
  LinearParams params = {.in = InOrder(operand.input.scaled, weights.input_order()),
                         .square_sums = operand.input.square_sums,
                         .epsilon = operand.epsilon,
                         .bias = memory_.Constant(bias),
                         .workspace = linear_workspace_,
                         .gain_scale = operand.gain_scale};
  launches_.emplace_back([this, params, output, matrix = &memory_.MatrixFor(weights, type_),
                          unordered = operand.input.scaled,
                          narrowed = narrowed_](const StepInputs& step) mutable {
    params.num_rows = narrowed ? step.num_logit_rows : step.shape.num_rows;
    if (params.num_rows == 0) return;
    params.weights = *matrix;
    params.out = output(step);
    if (step.shape.adapter_slices.empty()) return Linear(queue_, params);
    adapters_->Apply(params, unordered, step,
                     narrowed ? step.logit_adapter_tiles : step.adapter_tiles);
  });
}

Activations DeviceModel::InOrder(const Activations& in, std::span<const int32_t> order) {
  if (order.empty()) return in;
  const Activations out = {
      memory_.BufferFor<uint16_t>(kReorderedBuffer - in.cols, in.Size(max_rows_)), in.cols};
  AddLaunch(ReorderColumns, {.in = in, .order = memory_.Constant(order), .out = out});
  return out;
}

}  // namespace nibble::cuda
