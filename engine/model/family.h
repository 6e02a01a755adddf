// The model families that are served, each as what sets it apart from the common decoder.
#pragma once

#include <string_view>

#include "engine/checkpoint/json_node.h"

namespace nibble {

struct Family {
  // Which of a model's layers see only a window of keys, unless `layer_types` says.
  enum class Sliding {
    kNever,
    kAllLayers,   // If `sliding_window` is not null.
    kLateLayers,  // From `max_window_layers` on, if `use_sliding_window` is set.
  };

  std::string_view name;
  std::string_view model_type;
  std::string_view architecture;

  bool always_has_qkv_bias = false;
  bool reads_attention_bias = false;  // Whether that key puts a bias on q, k, v and o.
  bool reads_mlp_bias = false;
  bool norms_heads = false;        // Queries and keys pass through a norm, head by head.
  bool fuses_projections = false;  // The files hold qkv_proj and gate_up_proj, without biases.
  Sliding sliding = Sliding::kNever;

  // What transformers assumes for a key that config.json leaves out.
  int default_vocab_size = 0;
  int default_hidden_size = 4096;
  int default_mlp_size = 0;
  int default_context = 0;
  int default_kv_heads = 0;  // 0: as many as there are query heads.
  int default_head_dim = 0;  // 0: the hidden size divided among the query heads.
  int default_window = 4096;
  double default_norm_epsilon = 1e-6;
};

// The family of a config.json. Any other model type or architecture is refused by name.
const Family& FindFamily(const JsonNode& config);

}  // namespace nibble
