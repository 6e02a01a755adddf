// Prints how a config.json is read, as JSON, for the tests that compare with transformers:
//     config_driver FILE SERVED_CONTEXT
#include <exception>
#include <iostream>
#include <string>

#include "engine/model/config.h"

namespace nibble {
namespace {

template <typename T>
void PrintMember(const char* key, const T& value) {
  std::cout << '"' << key << "\":" << value << ',';
}

void PrintLayer(const LayerConfig& layer) {
  std::cout << '{';
  PrintMember("window", layer.window);
  PrintMember("base", layer.rotary.base);
  PrintMember("factor", layer.rotary.factor);
  PrintMember("scaling", static_cast<int>(layer.rotary.scaling));
  PrintMember("original_context", layer.rotary.original_context);
  PrintMember("attention_factor", layer.rotary.attention_factor);
  const char* separator = "\"frequencies\":[";
  for (const float frequency : RotaryFrequencies(layer.rotary)) {
    std::cout << separator << frequency;
    separator = ",";
  }
  std::cout << "]}";
}

void PrintConfig(const ModelConfig& config) {
  std::cout.precision(12);
  std::cout << std::boolalpha << '{';
  PrintMember("vocab_size", config.vocab_size);
  PrintMember("hidden_size", config.hidden_size);
  PrintMember("intermediate_size", config.mlp_size);
  PrintMember("num_attention_heads", config.num_heads);
  PrintMember("num_key_value_heads", config.num_kv_heads);
  PrintMember("head_dim", config.head_dim);
  PrintMember("max_position_embeddings", config.max_context);
  PrintMember("rms_norm_eps", config.norm_epsilon);
  PrintMember("attention_scale", config.attention_scale);
  PrintMember("tied", config.tied_head);
  PrintMember("silu", config.activation == Activation::kSilu);
  PrintMember("float16", config.trained_type == DType::kF16);
  const char* separator = "\"layers\":[";
  for (const LayerConfig& layer : config.layers) {
    std::cout << separator;
    PrintLayer(layer);
    separator = ",";
  }
  std::cout << "]}\n";
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    const auto json = nibble::JsonNode::ReadFile(argv[1]);
    nibble::PrintConfig(nibble::ReadModelConfig(json, std::stoi(argv[2])));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
