#include "tests/parity/seeded_checkpoint.h"

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <vector>

#include "engine/base/files.h"
#include "kernels/dtype.h"
#include "tests/support/tensor_files.h"

namespace nibble::parity {
namespace {

uint32_t HashOfIndex(uint32_t seed, uint32_t index) {
  uint32_t bits = index + (seed + 1) * 0x9E3779B9;
  for (const uint32_t multiplier : {0x85EBCA6B, 0xC2B2AE35}) {
    bits = (bits ^ (bits >> 15)) * multiplier;
  }
  return bits ^ (bits >> 15);
}

test::StoredTensor FollowRecipe(const nlohmann::json& recipe, uint32_t seed) {
  const auto dtype = recipe.at("dtype").get<std::string>();
  const auto shape = recipe.at("shape").get<std::vector<int64_t>>();
  const size_t count = std::accumulate(shape.begin(), shape.end(), 1, std::multiplies());
  if (recipe.contains("values")) {
    return {dtype, shape, test::BytesOf(recipe["values"].get<std::vector<int64_t>>())};
  }
  if (recipe.contains("mask")) {
    const auto mask = recipe.at("mask").get<uint32_t>();
    const auto base = recipe.at("base").get<uint32_t>();
    std::vector<uint32_t> words(count);
    for (size_t i = 0; i < count; ++i) words[i] = (HashOfIndex(seed, i) & mask) + base;
    return {dtype, shape, test::BytesOf(words)};
  }
  const auto center = recipe.at("center").get<float>();
  const auto spread = recipe.at("spread").get<float>();
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = center + spread * (static_cast<float>(HashOfIndex(seed, i) >> 16) / 32768 - 1);
  }
  return test::FloatTensor(dtype, shape, values);
}

}  // namespace

void WriteSeededCheckpoint(const std::filesystem::path& expected, const TemporaryFolder& folder,
                           const std::string& config_changes) {
  nlohmann::json model = ReadJsonFile(expected);
  model.at("config").merge_patch(nlohmann::json::parse(config_changes));
  folder.Write("config.json", model["config"].dump());

  test::StoredTensors tensors;
  uint32_t seed = 0;
  for (const nlohmann::json& recipe : model.at("recipes")) {
    tensors[recipe.at("name").get<std::string>()] = FollowRecipe(recipe, seed++);
  }
  folder.Write("model.safetensors", test::SafetensorsBytes(tensors));
}

}  // namespace nibble::parity
