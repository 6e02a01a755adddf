#include "engine/checkpoint/gguf/configuration.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

namespace nibble {
namespace {

constexpr int kMaxGgufSize = 1 << 30;

class GgufConfigWriter {
 public:
  explicit GgufConfigWriter(const GgufFile& file) : file_(file) {}

  nlohmann::json Write() && {
    WriteFamily();
    RefuseOtherKinds();
    WriteSizes();
    WriteRotary();
    if (architecture_ == "gemma3") WriteGemma();
    return std::move(config_);
  }

 private:
  void WriteFamily() {
    const int window = SizeOr("attention.sliding_window", 0);
    config_["sliding_window"] = window > 0 ? nlohmann::json(window) : nlohmann::json();
    if (architecture_ == "llama") {
      config_["model_type"] = window > 0 ? "mistral" : "llama";
    } else if (architecture_ == "gemma3") {
      config_["model_type"] = "gemma3_text";
    } else if (architecture_ == "qwen2" || architecture_ == "qwen3" || architecture_ == "phi3") {
      config_["model_type"] = architecture_;
    } else {
      file_["general.architecture"].RefuseChoice("llama, qwen2, qwen3, gemma3, phi3");
    }
    config_["attention_bias"] = Has("blk.0.attn_output.bias");
    config_["mlp_bias"] = Has("blk.0.ffn_down.bias");
    config_["tie_word_embeddings"] = !Has("output.weight");
    // The file does not say. fp16 holds its scales exactly, but only Llama's activations are known
    // to fit that type.
    const Tensor* query = Find("blk.0.attn_q.weight");
    const bool is_half = architecture_ == "llama" && query != nullptr && query->dtype != "BF16";
    config_["dtype"] = is_half ? "float16" : "bfloat16";
  }

  void RefuseOtherKinds() const {
    const JsonNode type = file_["general.type"];
    if (type.StringOr("model") != "model") type.RefuseChoice("model");
    if (SizeOr("expert_count", 0) > 0) {
      Key("expert_count").Refuse("is set, but mixtures of experts are not supported");
    }
    if (!Key("attention.causal").BoolOr(true)) {
      Key("attention.causal").Refuse("is false, so this model does not generate text");
    }
    if (SizeOr("pooling_type", 0) > 0) {
      Key("pooling_type").Refuse("is set, so this model embeds or ranks text and generates none");
    }
    for (const char* name :
         {"attn_logit_softcapping", "final_logit_softcapping", "attention.scale",
          "attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.yarn_log_multiplier"}) {
      if (Key(name).present() && Key(name).Number() != 0) {
        Key(name).Refuse("is set, which is not supported");
      }
    }
  }

  void WriteSizes() {
    const int num_heads = Size("attention.head_count");
    head_dim_ = SizeOr("attention.key_length", Size("embedding_length") / num_heads);
    if (SizeOr("attention.value_length", head_dim_) != head_dim_) {
      Key("attention.value_length").Refuse("must be the keys' length");
    }
    const Tensor* embedding = Find("token_embd.weight");
    if (embedding != nullptr) config_["vocab_size"] = embedding->shape[0];
    config_["hidden_size"] = Size("embedding_length");
    config_["intermediate_size"] = Size("feed_forward_length");
    config_["num_hidden_layers"] = Size("block_count");
    config_["num_attention_heads"] = num_heads;
    config_["num_key_value_heads"] = SizeOr("attention.head_count_kv", num_heads);
    config_["head_dim"] = head_dim_;
    config_["max_position_embeddings"] = Size("context_length");
    config_["rms_norm_eps"] = Key("attention.layer_norm_rms_epsilon").Positive();
  }

  void WriteRotary() {
    config_["rope_theta"] = RotaryBase();
    if (const int turned = SizeOr("rope.dimension_count", head_dim_); turned != head_dim_) {
      if (architecture_ != "phi3" || turned > head_dim_) {
        Key("rope.dimension_count").Refuse("must be the keys' length");
      }
      config_["partial_rotary_factor"] = static_cast<double>(turned) / head_dim_;
    }
    const JsonNode type = Key("rope.scaling.type");
    const std::string name = type.StringOr("linear");
    const JsonNode factor = Key("rope.scaling.factor").Or(Key("rope.scale_linear"));
    const bool stretches = name != "none" && factor.present() && factor.Number() != 0;
    if (Has(kGgufRopeFactors) || Has(kGgufShortRopeFactors) || Has(kGgufLongRopeFactors)) {
      if (stretches && name != "longrope" && factor.Number() != 1) {
        factor.Refuse("is set beside a tensor of rotary factors, which is not supported");
      }
      if (file_.has_data()) WriteRotaryFactors();
    } else if (Key("rope.scaling.attn_factor").PositiveOr(1) != 1) {
      Key("rope.scaling.attn_factor").Refuse("is set, but the tensors of LongRoPE are missing");
    } else if (name == "yarn") {
      WriteYarn(factor.Positive());
    } else if (name != "none" && name != "linear") {
      type.RefuseChoice("none, linear, yarn, and longrope with its tensors");
    } else if (stretches) {
      config_["rope_scaling"] = {{"rope_type", "linear"}, {"factor", factor.Positive()}};
    }
  }

  // Early files leave the base out. For Llama 2 and Phi-3 that means 10,000, but no Qwen or Gemma 3
  // has that base.
  double RotaryBase() const {
    const JsonNode base = Key("rope.freq_base");
    if (base.missing() && architecture_ != "llama" && architecture_ != "phi3") {
      base.Refuse("is missing; convert the model again with llama.cpp");
    }
    return base.PositiveOr(10000);
  }

  // Llama 3's scaling comes as a divisor for each frequency: LongRoPE, but at any length.
  void WriteRotaryFactors() {
    nlohmann::json& scaling = config_["rope_scaling"];
    scaling["rope_type"] = "longrope";
    scaling["attention_factor"] = Key("rope.scaling.attn_factor").PositiveOr(1);
    if (const Tensor* factors = Find(kGgufRopeFactors)) {
      scaling["short_factor"] = scaling["long_factor"] = ReadFactors(*factors);
      return;
    }
    config_["original_max_position_embeddings"] = Size("rope.scaling.original_context_length");
    for (const auto& [key, name] : {std::pair{"short_factor", kGgufShortRopeFactors},
                                    {"long_factor", kGgufLongRopeFactors}}) {
      if (!Has(name)) Key("rope.scaling").Refuse(std::string("needs the tensor ") + name);
      scaling[key] = ReadFactors(*Find(name));
    }
  }

  std::vector<float> ReadFactors(const Tensor& tensor) const {
    constexpr int kMaxFactors = 1 << 12;
    const TensorShape shape{SizeOr("rope.dimension_count", head_dim_) / 2};
    if (tensor.shape != shape || shape[0] > kMaxFactors) {
      tensor.Refuse("has shape " + FormatShape(tensor.shape) + ", but its metadata implies " +
                    FormatShape(shape));
    }
    return tensor.ToFloats();
  }

  void WriteYarn(double factor) {
    nlohmann::json& scaling = config_["rope_scaling"];
    scaling = {{"rope_type", "yarn"}, {"factor", factor}};
    for (const auto& [key, name] :
         {std::pair{"original_max_position_embeddings", "rope.scaling.original_context_length"},
          {"beta_fast", "rope.scaling.yarn_beta_fast"},
          {"beta_slow", "rope.scaling.yarn_beta_slow"}}) {
      if (Key(name).present()) scaling[key] = Key(name).Positive();
    }
    // The converter puts either of two settings here: `attention_factor`, or `attn_factor`, which
    // transformers ignores. The second is used to undo YaRN's gain, so it is the one below 1.
    const JsonNode gain = Key("rope.scaling.yarn_attn_factor");
    if (gain.present() && gain.Positive() >= 1) scaling["attention_factor"] = gain.Positive();
  }

  void WriteGemma() {
    config_["rope_local_base_freq"] = Key("rope.freq_base_swa").PositiveOr(10000);
    config_["sliding_window_pattern"] = SizeOr("attention.sliding_window_pattern", 6);
    // The file leaves this out. Only the 27B model, of 62 layers, departs from its heads' size.
    config_["query_pre_attn_scalar"] = Size("block_count") == 62
                                           ? Size("embedding_length") / Size("attention.head_count")
                                           : head_dim_;
  }

  JsonNode Key(const std::string& name) const { return file_[architecture_ + "." + name]; }
  int Size(const std::string& name) const { return Key(name).Integer(1, kMaxGgufSize); }

  int SizeOr(const std::string& name, int fallback) const {
    return Key(name).present() ? Key(name).Integer(0, kMaxGgufSize) : fallback;
  }

  const Tensor* Find(const std::string& tensor) const {
    const auto found = file_.tensors().find(tensor);
    return found == file_.tensors().end() ? nullptr : &found->second;
  }

  bool Has(const std::string& tensor) const { return Find(tensor) != nullptr; }

  const GgufFile& file_;
  const std::string architecture_ = file_["general.architecture"].String();
  int head_dim_ = 0;
  nlohmann::json config_;
};

JsonNode RestatedGgufNode(const GgufFile& file, nlohmann::json value) {
  return JsonNode::Of(std::make_shared<nlohmann::json>(std::move(value)),
                      file.path().string() + ", in the terms of transformers");
}

}  // namespace

JsonNode GgufModelConfig(const GgufFile& file) {
  return RestatedGgufNode(file, GgufConfigWriter(file).Write());
}

JsonNode GgufGenerationConfig(const GgufFile& file) {
  nlohmann::json config = {{"eos_token_id", nlohmann::json::array()}};
  for (const std::string role : {"eos", "eot", "eom"}) {
    const JsonNode id = file["tokenizer.ggml." + role + "_token_id"];
    // The largest value stands for none, as -1 does.
    const int64_t token = id.present() ? id.Integer(-1, std::numeric_limits<uint32_t>::max()) : -1;
    if (token < kMaxGgufSize) config["eos_token_id"].push_back(token);
  }
  for (const auto& [key, name] : {std::pair{"temperature", "temp"},
                                  {"top_p", "top_p"},
                                  {"top_k", "top_k"},
                                  {"min_p", "min_p"},
                                  {"repetition_penalty", "penalty_repeat"}}) {
    const JsonNode value = file[std::string("general.sampling.") + name];
    if (value.present()) config[key] = value.Number();
  }
  return RestatedGgufNode(file, std::move(config));
}

}  // namespace nibble
