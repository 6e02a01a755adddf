#include "engine/checkpoint/gguf/layout.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/checkpoint/gguf/blocks.h"
#include "engine/checkpoint/gguf/configuration.h"

namespace nibble {
namespace {

// Llama's files interleave the two halves of each head of the queries and keys. `head_dim` is 0
// for a tensor that is stored in order.
int StoredGgufRow(int row, int head_dim) {
  if (head_dim == 0) return row;
  const int in_head = row % head_dim;
  return row - in_head + in_head % (head_dim / 2) * 2 + in_head / (head_dim / 2);
}

class GgufWeights final : public WeightSource {
 public:
  GgufWeights(Tensor tensor, const GgufType& type, int interleaved_head_dim)
      : WeightSource(tensor.shape[0], tensor.shape[1], type.format),
        tensor_(std::move(tensor)),
        type_(type),
        head_dim_(interleaved_head_dim),
        stored_row_bytes_(tensor_.size_bytes / rows()) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    if (begin == end) return;
    if (type_.decode == nullptr && head_dim_ == 0) {
      return tensor_.Read(begin * stored_row_bytes_, (end - begin) * stored_row_bytes_, out.values);
    }
    // Small enough to be in the second cache still when it is decoded.
    constexpr size_t kPieceBytes = 96 << 10;
    const size_t stride = (head_dim_ == 0 ? 1 : 2) * stored_row_bytes_;
    const int piece_rows = std::clamp<size_t>(kPieceBytes / stride, 1, end - begin);
    const auto piece = std::make_unique_for_overwrite<uint8_t[]>(piece_rows * stride);
    for (int row = begin; row < end;) {
      const int run = head_dim_ == 0 ? rows() : head_dim_ / 2;  // Rows that are evenly spaced.
      const int count = std::min({piece_rows, end - row, run - row % run});
      tensor_.Read(StoredGgufRow(row, head_dim_) * stored_row_bytes_,
                   (count - 1) * stride + stored_row_bytes_, piece.get());
      for (int i = 0; i < count; ++i) DecodeRow(piece.get() + i * stride, out, row++ - begin);
    }
  }

 private:
  void DecodeRow(const uint8_t* stored, const WeightRows& out, size_t index) const {
    WeightRows row{.values = out.values + index * format().RowBytes(cols())};
    if (type_.decode == nullptr) {
      std::memcpy(row.values, stored, stored_row_bytes_);
      return;
    }
    const size_t groups = format().NumGroups(cols());
    const size_t blocks = cols() / type_.block_cols;
    row.scales = out.scales + index * groups;
    if (format().has_offsets) row.offsets = out.offsets + index * groups;
    if (format().two_level && out.super_groups != nullptr) {
      row.super_groups = out.super_groups + index * blocks;
    }
    type_.decode(stored, blocks, row);
    std::memset(out.zeros + index * groups, format().FixedZero(), groups);
  }

  Tensor tensor_;
  const GgufType& type_;
  int head_dim_;
  size_t stored_row_bytes_;
};

constexpr std::pair<std::string_view, std::string_view> kGgufModuleNames[] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
};

class GgufLayout final : public PackedLayout {
 public:
  explicit GgufLayout(const GgufFile& file)
      : architecture_(file["general.architecture"].String()),
        head_dim_(GgufModelConfig(file)["head_dim"].Integer(2, 1 << 30)),
        has_data_(file.has_data()) {}

  std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer, int rows,
                                           int cols) const override {
    Tensor tensor = store.Take(StoredName(layer) + ".weight", {rows, cols});
    const GgufType& type = *FindGgufType(tensor.dtype);
    return std::make_shared<GgufWeights>(std::move(tensor), type, InterleavedHeadDim(layer));
  }

  std::vector<float> TakeVector(TensorStore& store, const std::string& name,
                                int size) const override {
    const std::string module = name.substr(0, name.rfind('.'));
    const Tensor tensor = store.Take(StoredName(module) + name.substr(module.size()), {size});
    if (!has_data_) return {};
    const std::vector<float> stored = tensor.ToFloats();
    // Gemma's norms multiply by one more than their weights, and its files hold that sum.
    const float added = architecture_ == "gemma3" && module.ends_with("norm") ? 1 : 0;
    const int head_dim = InterleavedHeadDim(module);
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = stored[StoredGgufRow(i, head_dim)] - added;
    return values;
  }

  WeightFormat PromisedFormat(int /*cols*/) const override { return {}; }  // Each has its own.

 private:
  // "model.layers.3.mlp.up_proj" -> "blk.3.ffn_up"
  std::string StoredName(std::string_view module) const {
    constexpr std::string_view kLayers = "model.layers.";
    std::string name;
    if (module.starts_with(kLayers)) {
      module.remove_prefix(kLayers.size());
      const size_t number_size = module.find('.') + 1;
      name.append("blk.").append(module.substr(0, number_size));
      module.remove_prefix(number_size);
    }
    // In Gemma this norm is of the attention's result; elsewhere, of the MLP's input.
    if (architecture_ == "gemma3" && module == "post_attention_layernorm") {
      return name + "post_attention_norm";
    }
    for (const auto& [ours, stored] : kGgufModuleNames) {
      if (module == ours) return name.append(stored);
    }
    return name.append(module);
  }

  int InterleavedHeadDim(const std::string& module) const {
    const bool turns = module.ends_with(".q_proj") || module.ends_with(".k_proj");
    return architecture_ == "llama" && turns ? head_dim_ : 0;
  }

  std::string architecture_;
  int head_dim_;
  bool has_data_;
};

}  // namespace

std::unique_ptr<PackedLayout> MakeGgufLayout(const GgufFile& file) {
  return std::make_unique<GgufLayout>(file);
}

}  // namespace nibble
