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
    kMostLayers,  // All but the last of every `sliding_window_pattern`.
  };

  std::string_view name;
  std::string_view model_type;
  std::string_view architecture;
  // Of a multimodal model that holds one of this family, described by its `text_config`.
  std::string_view wrapper_model_type;
  std::string_view wrapper_architecture;

  bool always_has_qkv_bias = false;
  bool reads_attention_bias = false;  // Whether that key puts a bias on q, k, v and o.
  bool reads_mlp_bias = false;
  bool reads_partial_rotary = false;
  bool norms_heads = false;        // Queries and keys pass through a norm, head by head.
  bool fuses_projections = false;  // The files hold qkv_proj and gate_up_proj, without biases.
  bool norms_outputs = false;      // Attention and the MLP have a norm after them too.
  bool scales_embedding = false;   // By the root of the hidden size.
  bool overflows_fp16 = false;
  float norm_gain_offset = 0;  // Added to the stored gains.
  Sliding sliding = Sliding::kNever;
  std::string_view activation_key = "hidden_act";

  // What transformers assumes for a key that config.json leaves out.
  int default_vocab_size = 0;
  int default_hidden_size = 4096;
  int default_mlp_size = 0;
  int default_context = 0;
  int default_original_context = 0;  // 0: the whole context.
  int default_layers = 32;
  int default_heads = 32;
  int default_kv_heads = 0;  // 0: as many as there are query heads.
  int default_head_dim = 0;  // 0: the hidden size divided among the query heads.
  int default_window = 4096;
  int default_query_scalar = 0;  // 0: `query_pre_attn_scalar` is not read; the head size serves.
  double default_norm_epsilon = 1e-6;
  double default_rotary_base = 10000;
  double default_local_rotary_base = 0;  // 0: sliding layers have no rotary settings of their own.
  std::string_view default_activation = "silu";
  bool default_tied_head = false;
};

// The family of a config.json, or of the language model in it. Any other model type or architecture
// is refused by name.
const Family& FindFamily(const JsonNode& config);

}  // namespace nibble
