#include "engine/backend/cuda/training/frozen_model.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/backend/cuda/stages.h"

namespace nibble::cuda {
namespace {

class Freezer {
 public:
  Freezer(const Program& program, const Placements& placements, ModelMemory& memory)
      : placements_(placements), memory_(memory) {
    const std::vector<LoraSite> sites = LoraSites(program);
    for (int index = 0; index < std::ssize(sites); ++index) {
      const auto* first = &std::get<LinearOp>(program.ops[sites[index].parts[0].op]);
      sites_[first] = {index, 0, sites[index].rows};
    }
    for (const RotaryTable& table : program.rotary_tables) {
      model_.rotary_tables.push_back({.frequencies = memory.Constant(table.frequencies),
                                      .num_frequencies = static_cast<int>(table.frequencies.size()),
                                      .amplitude = table.amplitude,
                                      .num_still = table.unturned_cols / 2});
    }
    model_.vocab_size = program.vocab_size;
  }

  void Add(const EmbedStage& stage) {
    model_.embedding = {.table = *placements_.at(stage.embed->table.get()).matrix,
                        .scale = stage.embed->scale};
    model_.hidden_size = stage.embed->table->cols();
    model_.last_norm = Norm(*stage.norm);
  }

  void Add(const AttentionStage& stage) {
    const AttentionShape& shape = stage.attention->shape;
    FrozenAttention attention = {shape, stage.rotary->table, stage.query_norm != nullptr};
    if (attention.norms_heads) {
      attention.query_norm = Norm(*stage.query_norm, shape.num_heads);
      attention.key_norm = Norm(*stage.key_norm, shape.num_kv_heads);
    }
    model_.sublayers.push_back(
        {model_.last_norm, Project({stage.queries, stage.keys, stage.values}), attention});
  }

  void Add(const GatedStage& stage) {
    model_.sublayers.push_back(
        {model_.last_norm, Project({stage.gate, stage.up}), stage.activation->activation});
  }

  void Add(const ResidualStage& stage) {
    Sublayer& sublayer = model_.sublayers.back();
    sublayer.closing = Project({stage.linear});
    if (stage.addend_norm != nullptr) sublayer.output_norm = Norm(*stage.addend_norm);
    model_.last_norm = Norm(*stage.norm);
  }

  void Add(const LogitsStage& stage) {
    const WeightSource& head = *stage.logits->head;
    model_.head = {.weights = *placements_.at(&head).matrix,
                   .col_map = memory_.Constant(head.input_order())};
  }

  FrozenModel Finish() && { return std::move(model_); }

 private:
  DenseNorm Norm(const NormOp& op, int num_runs = 1) {
    return {.num_runs = num_runs,
            .width = static_cast<int>(op.gain.size()),
            .gain = memory_.Constant(op.gain),
            .epsilon = op.epsilon};
  }

  FrozenProjection Project(const std::vector<const LinearOp*>& linears) {
    FrozenProjection projection = {.cols = linears[0]->weights->cols()};
    std::vector<float> bias;
    std::vector<int32_t> row_map;
    for (const LinearOp* linear : linears) {
      const int first_row = projection.rows;
      const Placement& placement = placements_.at(linear->weights.get());
      // Layers that share a matrix follow each other, and between them have all its rows.
      if (projection.matrices.empty() ||
          projection.matrices.back().weights.data != placement.matrix->data) {
        projection.matrices.push_back(
            {.weights = *placement.matrix,
             .num_rows = placement.matrix->rows,
             .col_map = memory_.Constant(linear->weights->input_order())});
        row_map.assign(placement.matrix->rows, -1);
      }
      for (const int32_t packed_row : placement.rows) row_map[packed_row] = projection.rows++;
      if (std::ranges::count(row_map, -1) == 0) projection.matrices.back().row_map = Map(row_map);

      if (!linear->bias.empty()) {
        bias.resize(first_row);
        bias.insert(bias.end(), linear->bias.begin(), linear->bias.end());
      }
      if (const auto site = sites_.find(linear); site != sites_.end())
        projection.sites.push_back({site->second.index, first_row, site->second.rows});
    }
    if (!bias.empty()) bias.resize(projection.rows);
    projection.bias = memory_.Constant(bias);
    return projection;
  }

  // Layers mostly have the same few.
  const int32_t* Map(const std::vector<int32_t>& rows) {
    const int32_t*& known = maps_[rows];
    if (known == nullptr) known = memory_.Constant(rows);
    return known;
  }

  const Placements& placements_;
  ModelMemory& memory_;
  std::map<const LinearOp*, FrozenProjection::Site> sites_;  // By the first of its operations.
  std::map<std::vector<int32_t>, const int32_t*> maps_;
  FrozenModel model_;
};

}  // namespace

FrozenModel Freeze(const Program& program, const Placements& placements, ModelMemory& memory) {
  Freezer freezer(program, placements, memory);
  for (const Stage& stage : FuseStages(program))
    std::visit([&freezer](const auto& each) { freezer.Add(each); }, stage);
  return std::move(freezer).Finish();
}

}  // namespace nibble::cuda
