// A program as the GPU's trainer walks it: a row of sublayers over the weights that serving packed.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "engine/backend/cuda/model_memory.h"
#include "engine/backend/cuda/placement.h"
#include "engine/model/adapter.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/training/expand.h"
#include "kernels/cuda/training/layers.h"

namespace nibble::cuda {

// The linear layers that read one value, their outputs side by side.
struct FrozenProjection {
  struct Site {
    int index;  // Among LoraSites.
    int first_row;
    int rows;
  };

  int rows = 0;
  int cols = 0;
  std::vector<ExpandParams> matrices;  // All but their `out`.
  const float* bias = nullptr;
  std::vector<Site> sites;
};

struct FrozenAttention {
  int QueryCols() const { return shape.num_heads * shape.head_dim; }
  int KeyCols() const { return shape.num_kv_heads * shape.head_dim; }

  AttentionShape shape;
  int rotary_table = 0;
  bool norms_heads = false;
  DenseNorm query_norm;
  DenseNorm key_norm;
};

// residual += output_norm(closing(mixer(opening(norm(residual))))). Its norms lack their rows.
struct Sublayer {
  DenseNorm norm;
  FrozenProjection opening;
  std::variant<FrozenAttention, Activation> mixer;
  FrozenProjection closing;
  std::optional<DenseNorm> output_norm;
};

struct FrozenModel {
  int hidden_size = 0;
  int vocab_size = 0;
  EmbedParams embedding;
  std::vector<TurnParams> rotary_tables;
  std::vector<Sublayer> sublayers;
  DenseNorm last_norm;
  ExpandParams head;
};

// Keeps nothing of `program`. Its constants go into `memory`.
FrozenModel Freeze(const Program& program, const Placements& placements, ModelMemory& memory);

}  // namespace nibble::cuda
