#include "engine/model/model.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>
#include <set>

#include "engine/base/gguf_names.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/gguf/configuration.h"
#include "engine/checkpoint/json_node.h"
#include "engine/model/config.h"
#include "engine/model/decoder.h"

namespace nibble {
namespace {

// An id outside the vocabulary, such as the -1 that some files use for "none", can stop nothing.
void AddStopTokens(const JsonNode& config, int vocab_size, std::set<int32_t>& tokens) {
  const JsonNode ids = config["eos_token_id"];
  if (!ids.present()) return;
  for (const JsonNode& id : ids.is_list() ? ids.Items() : std::vector{ids}) {
    using Limits = std::numeric_limits<int32_t>;
    const int32_t token = id.Integer(Limits::min(), Limits::max());
    if (token >= 0 && token < vocab_size) tokens.insert(token);
  }
}

std::vector<int32_t> ReadStopTokens(const JsonNode& config, const JsonNode& generation,
                                    int vocab_size) {
  std::set<int32_t> tokens;
  for (const JsonNode& source : {config, config["text_config"], generation}) {
    AddStopTokens(source, vocab_size, tokens);
  }
  return {tokens.begin(), tokens.end()};
}

// These are only advice, so a senseless one does not keep the model from being served.
SamplingDefaults ReadSamplingDefaults(const JsonNode& generation) {
  const auto read = [&](const char* key, double min, double max) -> std::optional<float> {
    const JsonNode value = generation[key];
    if (value.is_number() && value.Number() >= min && value.Number() <= max) return value.Number();
    if (value.present()) {
      spdlog::warn("the model's default for {} is out of range, and ignored", key);
    }
    return std::nullopt;
  };
  constexpr double kSmallest = 1e-6;
  SamplingDefaults defaults{.temperature = read("temperature", 0, 2),
                            .top_p = read("top_p", kSmallest, 1),
                            .min_p = read("min_p", 0, 1),
                            .repetition_penalty = read("repetition_penalty", kSmallest, 100)};
  if (const auto top_k = read("top_k", -1, 1 << 24)) {
    defaults.top_k = std::max(static_cast<int>(*top_k), 0);
  }
  if (!generation["do_sample"].BoolOr(true)) defaults.temperature = 0;
  return defaults;
}

Model AssembleModel(const JsonNode& json, const JsonNode& generation, const ModelConfig& config,
                    Checkpoint checkpoint) {
  Model model;
  model.program = WriteDecoder(config, checkpoint);
  checkpoint.CheckAllTaken();
  model.max_context = config.max_context;
  model.stop_tokens = ReadStopTokens(json, generation, config.vocab_size);
  model.sampling = ReadSamplingDefaults(generation);
  model.description = config.family + ", " + std::to_string(config.layers.size()) + " layers, " +
                      checkpoint.Describe();
  return model;
}

Model AssembleGgufModel(const GgufFile& file, Quantization quantization, int served_context) {
  const JsonNode json = GgufModelConfig(file);
  const ModelConfig config = ReadModelConfig(json, served_context);
  return AssembleModel(json, GgufGenerationConfig(file), config, Checkpoint(file, quantization));
}

JsonNode ReadGenerationConfig(const std::filesystem::path& folder) {
  return JsonNode::ReadOptionalFile(folder / "generation_config.json");
}

}  // namespace

Model LoadModel(const std::filesystem::path& path, Quantization quantization, int served_context) {
  if (const auto gguf = FindGgufModel(path)) {
    return AssembleGgufModel(GgufFile(*gguf), quantization, served_context);
  }
  const JsonNode json = JsonNode::ReadFile(path / "config.json");
  const ModelConfig config = ReadModelConfig(json, served_context);
  return AssembleModel(json, ReadGenerationConfig(path), config,
                       Checkpoint(path, json, quantization));
}

Model OutlineModel(const std::filesystem::path& path, Quantization quantization) {
  if (IsGgufFile(path)) {
    return AssembleGgufModel(GgufFile(path, GgufFile::Extent::kHeader), quantization, 0);
  }
  const JsonNode json = JsonNode::ReadFile(path / "config.json");
  const ModelConfig config = ReadModelConfig(json);
  return AssembleModel(json, ReadGenerationConfig(path), config,
                       Checkpoint::Outline(path, json, quantization, config.trained_type));
}

}  // namespace nibble
