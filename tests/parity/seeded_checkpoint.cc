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

std::vector<float> HashedFloats(const nlohmann::json& recipe, uint32_t seed, size_t count) {
  const auto center = recipe.at("center").get<float>();
  const auto spread = recipe.at("spread").get<float>();
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = center + spread * (static_cast<float>(HashOfIndex(seed, i) >> 16) / 32768 - 1);
  }
  return values;
}

// Hashed bytes, but for each block's fp16 fields.
std::string HashedBlocks(const nlohmann::json& recipe, uint32_t seed) {
  const auto num_blocks = recipe.at("shape").at(0).get<int64_t>();
  const auto block_bytes = recipe.at("shape").at(1).get<int64_t>();
  std::string bytes(num_blocks * block_bytes, 0);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(HashOfIndex(seed, i));
  for (const nlohmann::json& field : recipe.at("fields")) {
    const auto offset = field.at("offset").get<int64_t>();
    const std::string halves =
        test::FloatTensor("F16", {num_blocks}, HashedFloats(field, seed, num_blocks)).bytes;
    for (int64_t block = 0; block < num_blocks; ++block) {
      halves.copy(&bytes[block * block_bytes + offset], 2, 2 * block);
    }
  }
  return bytes;
}

test::StoredTensor FollowRecipe(const nlohmann::json& recipe, uint32_t seed) {
  const auto dtype = recipe.at("dtype").get<std::string>();
  const auto shape = recipe.at("shape").get<std::vector<int64_t>>();
  const size_t count = std::accumulate(shape.begin(), shape.end(), 1, std::multiplies());
  if (recipe.contains("values")) {
    const auto values = recipe["values"].get<std::vector<int64_t>>();
    if (dtype == "I64") return {dtype, shape, test::BytesOf(values)};
    return {dtype, shape, test::BytesOf(std::vector<int32_t>(values.begin(), values.end()))};
  }
  if (recipe.contains("mask")) {
    const auto mask = recipe.at("mask").get<uint32_t>();
    const auto base = recipe.at("base").get<uint32_t>();
    std::vector<uint32_t> words(count);
    for (size_t i = 0; i < count; ++i) words[i] = (HashOfIndex(seed, i) & mask) + base;
    return {dtype, shape, test::BytesOf(words)};
  }
  if (recipe.contains("fields")) return {dtype, shape, HashedBlocks(recipe, seed)};
  return test::FloatTensor(dtype, shape, HashedFloats(recipe, seed, count));
}

std::string GgufBytes(const nlohmann::json& model) {
  constexpr size_t kAlignment = 32;
  const auto hex = model.at("gguf_header").get<std::string>();
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
  }
  uint32_t seed = 0;
  for (const nlohmann::json& recipe : model.at("recipes")) {
    bytes += FollowRecipe(recipe, seed++).bytes;
    bytes.resize((bytes.size() + kAlignment - 1) / kAlignment * kAlignment);
  }
  return bytes;
}

}  // namespace

std::string SeededTensorsFile(const nlohmann::json& recipes, uint32_t seed) {
  test::StoredTensors tensors;
  for (const nlohmann::json& recipe : recipes) {
    tensors[recipe.at("name").get<std::string>()] = FollowRecipe(recipe, seed++);
  }
  return test::SafetensorsBytes(tensors);
}

std::filesystem::path WriteSeededCheckpoint(const std::filesystem::path& expected,
                                            const TemporaryFolder& folder,
                                            const std::string& config_changes) {
  nlohmann::json model = ReadJsonFile(expected);
  if (model.contains("gguf_header")) return folder.Write("model.gguf", GgufBytes(model));
  model.at("config").merge_patch(nlohmann::json::parse(config_changes));
  folder.Write("config.json", model["config"].dump());
  folder.Write("model.safetensors", SeededTensorsFile(model.at("recipes"), 0));
  return folder.path();
}

}  // namespace nibble::parity
