#include "engine/model/model.h"

#include <limits>
#include <set>

#include "engine/checkpoint/checkpoint.h"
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

std::vector<int32_t> ReadStopTokens(const std::filesystem::path& folder, const JsonNode& config,
                                    int vocab_size) {
  std::set<int32_t> tokens;
  AddStopTokens(config, vocab_size, tokens);
  AddStopTokens(config["text_config"], vocab_size, tokens);
  AddStopTokens(JsonNode::ReadOptionalFile(folder / "generation_config.json"), vocab_size, tokens);
  return {tokens.begin(), tokens.end()};
}

Model AssembleModel(const std::filesystem::path& folder, const JsonNode& json,
                    const ModelConfig& config, Checkpoint& checkpoint) {
  Model model;
  model.program = WriteDecoder(config, checkpoint);
  checkpoint.CheckAllTaken();
  model.max_context = config.max_context;
  model.stop_tokens = ReadStopTokens(folder, json, config.vocab_size);
  model.description = config.family + ", " + std::to_string(config.layers.size()) + " layers, " +
                      checkpoint.Describe();
  return model;
}

}  // namespace

Model LoadModel(const std::filesystem::path& folder, Quantization quantization,
                int served_context) {
  const JsonNode json = JsonNode::ReadFile(folder / "config.json");
  const ModelConfig config = ReadModelConfig(json, served_context);
  Checkpoint checkpoint(folder, json, quantization);
  return AssembleModel(folder, json, config, checkpoint);
}

Model OutlineModel(const std::filesystem::path& folder, Quantization quantization) {
  const JsonNode json = JsonNode::ReadFile(folder / "config.json");
  const ModelConfig config = ReadModelConfig(json);
  Checkpoint checkpoint = Checkpoint::Outline(folder, json, quantization, config.trained_type);
  return AssembleModel(folder, json, config, checkpoint);
}

}  // namespace nibble
