// What config.json says about a model, with every default and every older spelling resolved.
#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/json_node.h"
#include "engine/model/rotary.h"
#include "kernels/activation.h"
#include "kernels/dtype.h"

namespace nibble {

struct LayerConfig {
  int window = 0;  // Keys seen, the token's own included; 0 means no limit.
  RotaryConfig rotary;
};

struct ModelConfig {
  std::string family;
  bool wrapped = false;  // It is the language model of a multimodal one.
  int vocab_size = 0;
  int hidden_size = 0;
  int mlp_size = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int max_context = 0;
  std::vector<LayerConfig> layers;

  float embedding_scale = 1;
  float attention_scale = 0;  // Multiplies the products of queries and keys.
  float norm_epsilon = 0;
  float norm_gain_offset = 0;  // Added to the stored gains.
  Activation activation = Activation::kSilu;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool norms_heads = false;
  bool norms_outputs = false;
  bool fused_projections = false;
  bool tied_head = false;
  bool overflows_fp16 = false;
  DType trained_type = DType::kBF16;
};

// Throws Error(kBadModel), naming the key, for what is wrong or not served. `served_context` is
// the longest sequence that will be run, or 0 for the model's whole context.
ModelConfig ReadModelConfig(const JsonNode& json, int served_context = 0);

}  // namespace nibble
