// The tensors of a model's folder, from one safetensors file or from shards. The model takes each
// out as it needs it, so whatever is left at the end is a tensor that it does not understand.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "engine/checkpoint/safetensors.h"

namespace nibble {

// Failures throw Error(kBadModel).
class TensorStore {
 public:
  explicit TensorStore(std::filesystem::path folder);
  // The tensors of a GGUF model.
  TensorStore(std::filesystem::path file, std::map<std::string, Tensor> tensors);

  // Whether the folder has a file that the constructor would begin with.
  static bool IsIn(const std::filesystem::path& folder);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  bool Has(const std::string& name) const { return tensors_.contains(name); }
  const Tensor& Peek(const std::string& name) const;
  Tensor Take(const std::string& name, const TensorShape& shape);

  bool HasUnder(const std::string& prefix) const;
  // Drops the tensors whose names start so.
  void DiscardUnder(const std::string& prefix);
  // Drops the tensors whose names end so.
  void Discard(const std::string& suffix);
  // Lets CheckAllTaken pass over this tensor.
  void MakeOptional(const std::string& name) { optional_.insert(name); }
  void CheckAllTaken() const;

 private:
  void AddShards(const std::filesystem::path& index_path);

  std::filesystem::path path_;
  std::string configuration_ = "config.json";  // What messages call it.
  std::map<std::string, Tensor> tensors_;
  std::set<std::string> optional_;
};

}  // namespace nibble
