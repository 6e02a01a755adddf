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
    // Phi-3.5 and Phi-4 too.
    {.name = "Phi-3",
     .model_type = "phi3",
     .architecture = "Phi3ForCausalLM",
     .fuses_projections = true,
     .sliding = Family::Sliding::kAllLayers,
     .default_vocab_size = 32064,
     .default_hidden_size = 3072,
     .default_mlp_size = 8192,
     .default_context = 4096,
     .default_window = 0,
     .default_norm_epsilon = 1e-5},
};

}  // namespace

const Family& FindFamily(const JsonNode& config) {
  const JsonNode model_type = config["model_type"];
  std::string served;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type.String()) {
      // A classifier or an embedder shares its type with the language model.
      for (const JsonNode& architecture : config["architectures"].Items()) {
        if (architecture.String() != family.architecture) {
          architecture.RefuseChoice(std::string(family.architecture));
        }
      }
      return family;
    }
    served += served.empty() ? "" : ", ";
    served += family.model_type;
  }
  model_type.RefuseChoice(served);
}

}  // namespace nibble
