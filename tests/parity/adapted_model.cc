#include "tests/parity/adapted_model.h"

#include <nlohmann/json.hpp>

#include "engine/adapters/peft.h"
#include "engine/base/files.h"

namespace nibble::parity {
namespace {

constexpr int kLargestSeededRank = 24;

Adapter ReadAsPeftFolder(const nlohmann::json& config, const std::string& weights,
                         const std::vector<LoraSite>& sites) {
  const TemporaryFolder folder;
  folder.Write(kPeftConfigFile, config.dump());
  folder.Write(kPeftWeightsFile, weights);
  return ReadPeftFolder(folder.path(), sites, kLargestSeededRank);
}

SeededAdapter ReadSeededAdapter(const nlohmann::json& expected, const std::string& name,
                                const std::vector<LoraSite>& sites) {
  const nlohmann::json& adapter = expected.at(name);
  const std::string weights = SeededTensorsFile(adapter.at("recipes"), adapter.at("first_seed"));
  return {
      std::make_shared<ServedAdapter>(name, ReadAsPeftFolder(adapter.at("config"), weights, sites)),
      adapter.at("logprobs").get<std::vector<float>>()};
}

}  // namespace

std::vector<SeededCase> AllAdaptedModels() {
  return {{"smollm2", "int8"},
          {"llama2_odd_widths", "int4"},
          {"qwen2", "int8"},
          {"qwen3", "int4"},
          {"phi3_short", "none"},
          {"phi4_mini", "int4"},
          {"gemma3", "int4"},
          {"gemma3_wrapped", "none"},
          {"llama3_packed_zero_points", "none"},
          {"qwen3_packed_awq", "none"},
          {"mistral_packed_act_order", "none"},
          {"llama_packed_gguf_k", "none"},
          {"gemma3_packed_gguf", "none"}};
}

std::string AdaptedCaseName(const testing::TestParamInfo<AdaptedCase>& info) {
  return std::get<0>(info.param).name + "_" + testing::PrintToString(std::get<1>(info.param));
}

AdaptedModel::AdaptedModel(const Target& target, const SeededCase& seeded)
    : SeededModel(target, seeded), sites(LoraSites(program)) {
  options.max_adapters = 2;
  options.max_adapter_rank = kLargestSeededRank;
  const std::string stem = "tests/parity/expected/adapters/" + seeded.model;
  const nlohmann::json expected = ReadJsonFile(stem + ".json");
  trained = ReadSeededAdapter(expected, "trained", sites);
  other = ReadSeededAdapter(expected, "other", sites);
  for (const nlohmann::json& sequence : expected.at("sequences")) {
    sequences.push_back(
        {sequence.at("tokens").get<std::vector<int32_t>>(),
         sequence.at("labels").get<std::vector<int32_t>>(),
         {sequence.at("loss").get<double>(), sequence.at("num_correct").get<int>()}});
  }
  const std::string file = ReadMaybeGzipped(stem + ".safetensors");
  gradients = ReadAsPeftFolder(expected["trained"]["config"], file, sites).values;
}

}  // namespace nibble::parity
