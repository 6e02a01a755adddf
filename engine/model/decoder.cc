#include "engine/model/decoder.h"

#include <algorithm>
#include <utility>

#include "engine/checkpoint/row_range.h"

namespace nibble {
namespace {

// Where `item` is in `items`, to which it is added if it is new.
template <typename T>
int IndexAdding(std::vector<T>& items, const T& item) {
  const auto index = std::find(items.begin(), items.end(), item) - items.begin();
  if (index == std::ssize(items)) items.push_back(item);
  return index;
}

struct DecoderNames {
  std::string body;
  std::string head;
};

// Of a multimodal model, only the language model is taken. Its tensors are named as in the
// published files, or as transformers has named its modules since 4.52.
DecoderNames LocateDecoder(const ModelConfig& config, Checkpoint& checkpoint) {
  if (!config.wrapped) return {"model", "lm_head"};
  for (const std::string part : {"vision_tower.", "multi_modal_projector."}) {
    checkpoint.PassOver(part);
    checkpoint.PassOver("model." + part);
  }
  if (checkpoint.HasTensorsUnder("model.language_model.")) {
    return {"model.language_model", "lm_head"};
  }
  return {"language_model.model", "language_model.lm_head"};
}

class DecoderWriter {
 public:
  DecoderWriter(const ModelConfig& config, Checkpoint& checkpoint)
      : config_(config), checkpoint_(checkpoint) {}

  Program Write(const DecoderNames& names) && {
    const VocabularyWeights vocabulary =
        checkpoint_.TakeVocabulary(names.body + ".embed_tokens", names.head, config_.tied_head,
                                   config_.vocab_size, Width(residual_));

    Emit(EmbedOp{vocabulary.embedding, residual_, config_.embedding_scale});
    for (size_t i = 0; i < config_.layers.size(); ++i) {
      Layer(names.body + ".layers." + std::to_string(i), config_.layers[i]);
    }
    Norm(names.body + ".norm", residual_, normed_);
    Emit(LogitsOp{normed_, vocabulary.head});

    for (const RotaryConfig& rotary : rotaries_) {
      program_.rotary_tables.push_back({.frequencies = RotaryFrequencies(rotary),
                                        .amplitude = static_cast<float>(rotary.attention_factor),
                                        .unturned_cols = config_.head_dim - rotary.turned_cols});
    }
    program_.vocab_size = config_.vocab_size;
    // Such a model's files may have been converted to fp16, which its weights do fit.
    const bool overflows = config_.overflows_fp16 && config_.trained_type == DType::kF16;
    program_.trained_type = overflows ? DType::kBF16 : config_.trained_type;
    return std::move(program_);
  }

 private:
  // Where attention's output has no norm, the MLP's input norm goes by that name.
  void Layer(const std::string& name, const LayerConfig& layer) {
    const std::string after_attention = name + ".post_attention_layernorm";
    Norm(name + ".input_layernorm", residual_, normed_);
    SelfAttention(name + ".self_attn", layer);
    if (config_.norms_outputs) Norm(after_attention, delta_, delta_);
    Emit(AddOp{residual_, delta_});

    Norm(config_.norms_outputs ? name + ".pre_feedforward_layernorm" : after_attention, residual_,
         normed_);
    GatedMlp(name + ".mlp");
    if (config_.norms_outputs) Norm(name + ".post_feedforward_layernorm", delta_, delta_);
    Emit(AddOp{residual_, delta_});
  }

  // normed_ -> delta_
  void SelfAttention(const std::string& name, const LayerConfig& layer) {
    if (config_.fused_projections) {
      FusedLinears(name + ".qkv_proj", normed_, {queries_, keys_, values_});
    } else {
      Linear(name + ".q_proj", normed_, queries_, config_.qkv_bias);
      Linear(name + ".k_proj", normed_, keys_, config_.qkv_bias);
      Linear(name + ".v_proj", normed_, values_, config_.qkv_bias);
    }
    if (config_.norms_heads) {
      NormHeads(name + ".q_norm", queries_);
      NormHeads(name + ".k_norm", keys_);
    }
    Emit(RotaryOp{queries_, keys_, IndexAdding(rotaries_, layer.rotary)});
    const AttentionShape shape{.num_heads = config_.num_heads,
                               .num_kv_heads = config_.num_kv_heads,
                               .head_dim = config_.head_dim,
                               .scale = config_.attention_scale,
                               .window = layer.window};
    const int cache_group = IndexAdding(program_.cache_windows, layer.window);
    Emit(AttentionOp{queries_, keys_, values_, attended_, shape, cache_group});
    Linear(name + ".o_proj", attended_, delta_, config_.attention_output_bias);
  }

  // normed_ -> delta_
  void GatedMlp(const std::string& name) {
    if (config_.fused_projections) {
      FusedLinears(name + ".gate_up_proj", normed_, {gate_, up_});
    } else {
      Linear(name + ".gate_proj", normed_, gate_, config_.mlp_bias);
      Linear(name + ".up_proj", normed_, up_, config_.mlp_bias);
    }
    Emit(GatedActivationOp{gate_, up_, activated_, config_.activation});
    Linear(name + ".down_proj", activated_, delta_, config_.mlp_bias);
  }

  void Linear(const std::string& name, ValueId in, ValueId out, bool has_bias) {
    LinearOp linear{name, in, out, checkpoint_.TakeLinear(name, Width(out), Width(in))};
    if (has_bias) linear.bias = checkpoint_.TakeVector(name + ".bias", Width(out));
    Emit(std::move(linear));
  }

  // Layers that are stored as one matrix, each below the last.
  void FusedLinears(const std::string& name, ValueId in, const std::vector<ValueId>& outs) {
    int rows = 0;
    for (const ValueId out : outs) rows += Width(out);
    const Weights whole = checkpoint_.TakeLinear(name, rows, Width(in));
    int first_row = 0;
    for (const ValueId out : outs) {
      Emit(LinearOp{name, in, out, std::make_shared<WeightRowRange>(whole, first_row, Width(out))});
      first_row += Width(out);
    }
  }

  void Norm(const std::string& name, ValueId in, ValueId out) {
    Emit(NormOp{in, out, Gain(name, Width(in)), config_.norm_epsilon});
  }

  void NormHeads(const std::string& name, ValueId heads) {
    Emit(NormOp{heads, heads, Gain(name, config_.head_dim), config_.norm_epsilon});
  }

  std::vector<float> Gain(const std::string& name, int size) {
    std::vector<float> gains = checkpoint_.TakeVector(name + ".weight", size);
    for (float& gain : gains) gain += config_.norm_gain_offset;
    return gains;
  }

  void Emit(Op op) { program_.ops.push_back(std::move(op)); }
  int Width(ValueId value) const { return program_.value_widths[value]; }

  ValueId NewValue(int width) {
    program_.value_widths.push_back(width);
    return program_.value_widths.size() - 1;
  }

  const ModelConfig& config_;
  Checkpoint& checkpoint_;
  Program program_;
  std::vector<RotaryConfig> rotaries_;

  const ValueId residual_ = NewValue(config_.hidden_size);
  const ValueId normed_ = NewValue(config_.hidden_size);
  const ValueId delta_ = NewValue(config_.hidden_size);
  const ValueId queries_ = NewValue(config_.num_heads * config_.head_dim);
  const ValueId keys_ = NewValue(config_.num_kv_heads * config_.head_dim);
  const ValueId values_ = NewValue(config_.num_kv_heads * config_.head_dim);
  const ValueId attended_ = NewValue(config_.num_heads * config_.head_dim);
  const ValueId gate_ = NewValue(config_.mlp_size);
  const ValueId up_ = NewValue(config_.mlp_size);
  const ValueId activated_ = NewValue(config_.mlp_size);
};

}  // namespace

Program WriteDecoder(const ModelConfig& config, Checkpoint& checkpoint) {
  return DecoderWriter(config, checkpoint).Write(LocateDecoder(config, checkpoint));
}

}  // namespace nibble
