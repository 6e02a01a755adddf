#include "engine/checkpoint/tensor_store.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "engine/base/error.h"
#include "engine/checkpoint/json_node.h"

namespace nibble {
namespace {

constexpr const char* kSingleFileName = "model.safetensors";
constexpr const char* kShardIndexName = "model.safetensors.index.json";

// Only the name is judged, not where it leads: the hub's cache is made of links out of the folder.
std::string ConfinedShardName(const JsonNode& entry) {
  std::string name = entry.String();
  const std::filesystem::path path = name;
  if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end() ||
      name.find('\0') != std::string::npos) {
    entry.Refuse("names a file outside the model's folder: " + name);
  }
  return name;
}

}  // namespace

TensorStore::TensorStore(std::filesystem::path folder) : path_(std::move(folder)) {
  const std::filesystem::path single = path_ / kSingleFileName;
  const std::filesystem::path index = path_ / kShardIndexName;
  std::error_code ignored;
  if (std::filesystem::exists(single, ignored)) {
    tensors_ = SafetensorsFile(single).tensors();
  } else if (std::filesystem::exists(index, ignored)) {
    AddShards(index);
  } else {
    throw Error(ErrorKind::kBadModel,
                path_.string() + " has neither model.safetensors nor " + index.filename().string() +
                    ", nor a GGUF file; weights in other formats are not supported");
  }
}

TensorStore::TensorStore(std::filesystem::path file, std::map<std::string, Tensor> tensors)
    : path_(std::move(file)), configuration_("its metadata"), tensors_(std::move(tensors)) {}

bool TensorStore::IsIn(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kSingleFileName, ignored) ||
         std::filesystem::exists(folder / kShardIndexName, ignored);
}

void TensorStore::AddShards(const std::filesystem::path& index_path) {
  const JsonNode weight_map = JsonNode::ReadFile(index_path)["weight_map"];
  std::set<std::string> shards;
  for (const std::string& name : weight_map.Keys()) {
    shards.insert(ConfinedShardName(weight_map[name]));
  }
  if (shards.empty()) weight_map.Refuse("names no file");
  for (const std::string& shard : shards) {
    const SafetensorsFile file(path_ / shard);
    for (const auto& [name, tensor] : file.tensors()) {
      if (!tensors_.emplace(name, tensor).second) tensor.Refuse("is in another shard too");
    }
  }
}

const Tensor& TensorStore::Peek(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw Error(ErrorKind::kBadModel, path_.string() + ": tensor " + name + " is missing");
  }
  return found->second;
}

Tensor TensorStore::Take(const std::string& name, const TensorShape& shape) {
  Tensor tensor = Peek(name);
  if (tensor.shape != shape) {
    tensor.Refuse("has shape " + FormatShape(tensor.shape) + ", but " + configuration_ +
                  " implies " + FormatShape(shape));
  }
  tensors_.erase(name);
  return tensor;
}

bool TensorStore::HasUnder(const std::string& prefix) const {
  const auto first = tensors_.lower_bound(prefix);
  return first != tensors_.end() && first->first.starts_with(prefix);
}

void TensorStore::DiscardUnder(const std::string& prefix) {
  std::erase_if(tensors_, [&](const auto& entry) { return entry.first.starts_with(prefix); });
}

void TensorStore::Discard(const std::string& suffix) {
  std::erase_if(tensors_, [&](const auto& entry) { return entry.first.ends_with(suffix); });
}

void TensorStore::CheckAllTaken() const {
  for (const auto& [name, tensor] : tensors_) {
    if (optional_.contains(name)) continue;
    tensor.Refuse("is no part of the model that " + configuration_ + " describes");
  }
}

}  // namespace nibble
