#include "engine/model/family.h"

#include <string>

namespace nibble {
namespace {

constexpr Family kFamilies[] = {
    // SmolLM2 too.
    {.name = "Llama",
     .model_type = "llama",
     .architecture = "LlamaForCausalLM",
     .reads_attention_bias = true,
     .reads_mlp_bias = true,
     .default_vocab_size = 32000,
     .default_mlp_size = 11008,
     .default_context = 2048},
    {.name = "Mistral",
     .model_type = "mistral",
     .architecture = "MistralForCausalLM",
     .sliding = Family::Sliding::kAllLayers,
     .default_vocab_size = 32000,
     .default_mlp_size = 14336,
     .default_context = 131072,
     .default_kv_heads = 8},
    // Qwen2.5 too.
    {.name = "Qwen2",
     .model_type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .always_has_qkv_bias = true,
     .sliding = Family::Sliding::kLateLayers,
     .default_vocab_size = 151936,
     .default_mlp_size = 22016,
     .default_context = 32768,
     .default_kv_heads = 32},
    {.name = "Qwen3",
     .model_type = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .reads_attention_bias = true,
     .norms_heads = true,
     .sliding = Family::Sliding::kLateLayers,
     .default_vocab_size = 151936,
     .default_mlp_size = 22016,
     .default_context = 32768,
     .default_kv_heads = 32,
     .default_head_dim = 128},
    // Phi-3.5, Phi-4 and Phi-4-mini too.
    {.name = "Phi-3",
     .model_type = "phi3",
     .architecture = "Phi3ForCausalLM",
     .reads_partial_rotary = true,
     .fuses_projections = true,
     .sliding = Family::Sliding::kAllLayers,
     .default_vocab_size = 32064,
     .default_hidden_size = 3072,
     .default_mlp_size = 8192,
     .default_context = 4096,
     .default_original_context = 4096,
     .default_window = 0,
     .default_norm_epsilon = 1e-5},
    {.name = "Gemma 3",
     .model_type = "gemma3_text",
     .architecture = "Gemma3ForCausalLM",
     .wrapper_model_type = "gemma3",
     .wrapper_architecture = "Gemma3ForConditionalGeneration",
     .reads_attention_bias = true,
     .norms_heads = true,
     .norms_outputs = true,
     .scales_embedding = true,
     .overflows_fp16 = true,
     .norm_gain_offset = 1,
     .sliding = Family::Sliding::kMostLayers,
     .activation_key = "hidden_activation",
     .default_vocab_size = 262208,
     .default_hidden_size = 2304,
     .default_mlp_size = 9216,
     .default_context = 131072,
     .default_layers = 26,
     .default_heads = 8,
     .default_kv_heads = 4,
     .default_head_dim = 256,
     .default_query_scalar = 256,
     .default_rotary_base = 1e6,
     .default_local_rotary_base = 10000,
     .default_activation = "gelu_pytorch_tanh",
     .default_tied_head = true},
};

void RequireChoice(const JsonNode& setting, std::string_view served) {
  if (setting.present() && setting.String() != served) setting.RefuseChoice(std::string(served));
}

// A classifier or an embedder shares its type with the language model.
void RequireArchitecture(const JsonNode& config, std::string_view served) {
  for (const JsonNode& architecture : config["architectures"].Items()) {
    RequireChoice(architecture, served);
  }
}

}  // namespace

const Family& FindFamily(const JsonNode& config) {
  const JsonNode model_type = config["model_type"];
  std::string served;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type.String()) {
      RequireArchitecture(config, family.architecture);
      return family;
    }
    served += served.empty() ? "" : ", ";
    served += family.model_type;
    if (family.wrapper_model_type.empty()) continue;
    if (family.wrapper_model_type == model_type.String()) {
      RequireArchitecture(config, family.wrapper_architecture);
      RequireChoice(config["text_config"]["model_type"], family.model_type);
      return family;
    }
    served += ", ";
    served += family.wrapper_model_type;
  }
  model_type.RefuseChoice(served);
}

}  // namespace nibble
