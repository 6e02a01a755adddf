#include "engine/model/config.h"

#include <algorithm>
#include <cmath>

#include "engine/model/family.h"

namespace nibble {
namespace {

// Far beyond any real model, and small enough that products of sizes fit their types.
constexpr int kMaxConfigWidth = 1 << 24;
constexpr int kMaxConfigCount = 1 << 12;  // Of layers, heads and a head's columns.
constexpr int kMaxConfigPositions = 1 << 30;
// What transformers assumes for Gemma's `sliding_window_pattern` and Qwen's `max_window_layers`.
constexpr int kDefaultWindowPattern = 6;
constexpr int kDefaultFirstWindowLayer = 28;

int SizeOr(const JsonNode& size, int fallback, int max) {
  return size.present() ? size.Integer(1, max) : fallback;
}

void ReadHeadShape(const JsonNode& json, const Family& family, ModelConfig& config) {
  config.num_heads = SizeOr(json["num_attention_heads"], family.default_heads, kMaxConfigCount);

  const JsonNode kv_heads = json["num_key_value_heads"];
  const bool by_default = kv_heads.missing() && family.default_kv_heads > 0;
  config.num_kv_heads =
      SizeOr(kv_heads, by_default ? family.default_kv_heads : config.num_heads, kMaxConfigCount);
  if (config.num_heads % config.num_kv_heads != 0) {
    kv_heads.Refuse("must divide num_attention_heads");
  }

  const int share = config.hidden_size / config.num_heads;
  config.head_dim =
      SizeOr(json["head_dim"], family.default_head_dim > 0 ? family.default_head_dim : share,
             kMaxConfigCount);
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    json["head_dim"].Refuse("comes to " + std::to_string(config.head_dim) +
                            ", but must be even and positive");
  }
}

// The window of the layers that slide, or 0. Null means none, whatever the default.
int ReadSlidingWindow(const JsonNode& json, const Family& family) {
  if (family.sliding == Family::Sliding::kNever) return 0;
  if (family.sliding == Family::Sliding::kLateLayers && !json["use_sliding_window"].BoolOr(false)) {
    return 0;
  }
  const JsonNode window = json["sliding_window"];
  return SizeOr(window, window.missing() ? family.default_window : 0, kMaxConfigPositions);
}

// For a configuration without `layer_types`.
bool SlidesByRule(const JsonNode& json, const Family& family, int layer, int window) {
  if (family.sliding == Family::Sliding::kMostLayers) {
    const int pattern =
        SizeOr(json["sliding_window_pattern"], kDefaultWindowPattern, kMaxConfigCount);
    const bool slides = (layer + 1) % pattern != 0;
    if (slides && window == 0) {
      json["sliding_window"].Refuse("is null, but the model has local layers");
    }
    return slides;
  }
  if (family.sliding == Family::Sliding::kLateLayers) {
    const JsonNode first = json["max_window_layers"];
    if (layer < (first.present() ? first.Integer(0, kMaxConfigCount) : kDefaultFirstWindowLayer)) {
      return false;
    }
  }
  return window > 0;
}

bool IsSlidingType(const JsonNode& layer_type, int window) {
  if (layer_type.String() == "full_attention") return false;
  if (layer_type.String() != "sliding_attention") {
    layer_type.RefuseChoice("full_attention, sliding_attention");
  }
  if (window == 0) layer_type.Refuse("is sliding_attention, but the model has no sliding window");
  return true;
}

std::vector<LayerConfig> ReadLayerConfigs(const JsonNode& json, const Family& family,
                                          const RotarySizes& sizes) {
  std::vector<LayerConfig> layers(
      SizeOr(json["num_hidden_layers"], family.default_layers, kMaxConfigCount));
  const std::vector<JsonNode> types = json["layer_types"].Items();
  if (!types.empty() && types.size() != layers.size()) {
    json["layer_types"].Refuse("must have num_hidden_layers entries");
  }
  const int window = ReadSlidingWindow(json, family);
  for (int i = 0; i < std::ssize(layers); ++i) {
    const bool slides =
        types.empty() ? SlidesByRule(json, family, i, window) : IsSlidingType(types[i], window);
    layers[i].window = slides ? window : 0;
    layers[i].rotary = ReadRotaryConfig(json, family, slides, sizes);
  }
  return layers;
}

// YaRN is often switched on by adding its settings alone, leaving max_position_embeddings as it
// was.
int StretchedContext(const std::vector<LayerConfig>& layers, int max_positions) {
  double context = kMaxConfigPositions;
  for (const LayerConfig& layer : layers) {
    if (layer.rotary.scaling != RotaryConfig::Scaling::kYarn) return max_positions;
    context = std::min(context, layer.rotary.original_context * layer.rotary.factor);
  }
  return std::max(max_positions, static_cast<int>(context));
}

Activation ReadActivation(const JsonNode& json, const Family& family) {
  const JsonNode setting = json[std::string(family.activation_key)];
  const std::string name = setting.StringOr(std::string(family.default_activation));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  setting.RefuseChoice("silu, gelu_pytorch_tanh");
}

JsonNode TypeSetting(const JsonNode& json) { return json["dtype"].Or(json["torch_dtype"]); }

DType ReadTrainedType(const JsonNode& setting) {
  const std::string name = setting.StringOr("bfloat16");
  if (name == "float32") return DType::kF32;
  return name == "float16" ? DType::kF16 : DType::kBF16;
}

// Settings that leave no trace in the tensors, so that a wrong model would load without a fault.
void RefuseUnservedArithmetic(const JsonNode& json) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (json[key].present()) json[key].Refuse("is set, but soft-capping is not supported");
  }
  for (const char* key : {"rope_interleaved", "use_bidirectional_attention"}) {
    if (json[key].BoolOr(false)) json[key].Refuse("is true, which is not supported");
  }
}

void ReadModelShape(const JsonNode& json, const Family& family, int served_context,
                    ModelConfig& config) {
  config.vocab_size = SizeOr(json["vocab_size"], family.default_vocab_size, kMaxConfigWidth);
  config.hidden_size = SizeOr(json["hidden_size"], family.default_hidden_size, kMaxConfigWidth);
  config.mlp_size = SizeOr(json["intermediate_size"], family.default_mlp_size, kMaxConfigWidth);
  ReadHeadShape(json, family, config);
  const int positions =
      SizeOr(json["max_position_embeddings"], family.default_context, kMaxConfigPositions);
  config.layers = ReadLayerConfigs(
      json, family, {config.head_dim, positions, served_context > 0 ? served_context : positions});
  config.max_context = StretchedContext(config.layers, positions);
}

void ReadModelArithmetic(const JsonNode& json, const Family& family, ModelConfig& config) {
  RefuseUnservedArithmetic(json);
  if (family.scales_embedding) config.embedding_scale = std::sqrt(config.hidden_size);
  const double query_scalar =
      family.default_query_scalar > 0
          ? json["query_pre_attn_scalar"].PositiveOr(family.default_query_scalar)
          : config.head_dim;
  config.attention_scale = 1 / std::sqrt(static_cast<float>(query_scalar));
  config.norm_epsilon = json["rms_norm_eps"].PositiveOr(family.default_norm_epsilon);
  config.norm_gain_offset = family.norm_gain_offset;
  config.activation = ReadActivation(json, family);
  config.attention_output_bias =
      family.reads_attention_bias && json["attention_bias"].BoolOr(false);
  config.qkv_bias = family.always_has_qkv_bias || config.attention_output_bias;
  config.mlp_bias = family.reads_mlp_bias && json["mlp_bias"].BoolOr(false);
  config.norms_heads = family.norms_heads;
  config.norms_outputs = family.norms_outputs;
  config.fused_projections = family.fuses_projections;
  config.overflows_fp16 = family.overflows_fp16;
}

}  // namespace

ModelConfig ReadModelConfig(const JsonNode& json, int served_context) {
  const Family& family = FindFamily(json);
  ModelConfig config;
  config.family = family.name;
  config.wrapped = json["model_type"].String() != family.model_type;
  const JsonNode text = config.wrapped ? json["text_config"] : json;
  ReadModelShape(text, family, served_context, config);
  ReadModelArithmetic(text, family, config);
  // A wrapper may state these two for the model in it.
  config.tied_head =
      json["tie_word_embeddings"].Or(text["tie_word_embeddings"]).BoolOr(family.default_tied_head);
  config.trained_type = ReadTrainedType(TypeSetting(json).Or(TypeSetting(text)));
  return config;
}

}  // namespace nibble
