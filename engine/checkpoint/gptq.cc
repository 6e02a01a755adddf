#include "engine/checkpoint/gptq.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "engine/checkpoint/transposed_weights.h"

namespace nibble {
namespace {

// A word holds consecutive inputs of one output from the low bits up, as our values do.
class GptqWeights final : public TransposedWeights {
 public:
  GptqWeights(TensorStore& store, const std::string& layer, int rows, int cols,
              const TransposedScheme& scheme)
      : TransposedWeights(store, layer, rows, cols, scheme, {cols * scheme.bits / 32, rows}) {}

 private:
  void ReadStrip(int word, int first_row, int count, Strip& strip) const override {
    const size_t first = static_cast<size_t>(word) * rows() + first_row;
    std::memcpy(strip.data(), levels() + first * sizeof(uint32_t), count * sizeof(uint32_t));
  }
};

void CheckGroupsInOrder(const Tensor& group_index, int group_size) {
  const std::vector<int32_t> groups = group_index.ReadAll<int32_t>();
  for (int col = 0; col < std::ssize(groups); ++col) {
    if (groups[col] != col / group_size) {
      group_index.Refuse("is not in order, but act-order is not supported");
    }
  }
}

// AutoGPTQ used to give a bias of zeros to the layers that have none.
void ExcuseZeroBias(TensorStore& store, const std::string& name) {
  if (!store.Has(name)) return;
  const std::vector<float> bias = store.Peek(name).ToFloats();
  if (std::all_of(bias.begin(), bias.end(), [](float value) { return value == 0; })) {
    store.MakeOptional(name);
  }
}

class GptqLayout final : public PackedLayout {
 public:
  explicit GptqLayout(const TransposedScheme& scheme) : scheme_(scheme) {}

  std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer, int rows,
                                           int cols) const override {
    if (!store.Has(layer + ".qweight")) return nullptr;
    auto weights = std::make_shared<GptqWeights>(store, layer, rows, cols, scheme_);
    if (store.Has(layer + ".g_idx")) {
      CheckGroupsInOrder(TakePackedWords(store, layer + ".g_idx", {cols}),
                         weights->format().group_size);
    }
    ExcuseZeroBias(store, layer + ".bias");
    return weights;
  }

  WeightFormat PromisedFormat(int cols) const override { return scheme_.Format(cols); }

 private:
  TransposedScheme scheme_;
};

// Version 1 stores zero points less one. The ones go back onto a whole word at once, because a zero
// point of 0 has borrowed from its neighbor.
uint32_t GptqZerosAddend(const JsonNode& format, int bits) {
  if (format.StringOr("gptq") == "gptq") return bits == 4 ? 0x11111111 : 0x01010101;
  if (format.String() != "gptq_v2") format.RefuseChoice("gptq, gptq_v2");
  return 0;
}

// A pattern that begins with "-:" only leaves layers plain, which their tensors show.
void RefuseGptqOverrides(const JsonNode& overrides) {
  for (const std::string& pattern : overrides.Keys()) {
    if (pattern.starts_with("-:")) continue;
    overrides.Refuse("gives some layers other settings, which is not supported");
  }
}

}  // namespace

std::unique_ptr<PackedLayout> MakeGptqLayout(const JsonNode& settings, const JsonNode& own_file) {
  const auto setting = [&](const std::string& key) {
    return settings.present() && !own_file[key].present() ? settings[key]
                                                          : settings[key].Or(own_file[key]);
  };
  TransposedScheme scheme;
  scheme.bits = ReadPackedBits(setting("bits"));
  scheme.group_size = ReadGroupSize(setting("group_size"));
  scheme.symmetric = setting("sym").BoolOr(true);
  scheme.zeros_addend =
      GptqZerosAddend(setting("checkpoint_format").Or(setting("format")), scheme.bits);

  RefuseGptqOverrides(setting("dynamic"));
  if (setting("is_marlin_format").BoolOr(false)) {
    setting("is_marlin_format").Refuse("is true, which is not supported");
  }
  // Static groups, like a single one, are made of consecutive inputs whatever the order.
  const bool static_groups =
      setting("static_groups").Or(setting("meta")["static_groups"]).BoolOr(false);
  if (setting("desc_act").BoolOr(false) && scheme.group_size > 0 && !static_groups) {
    setting("desc_act").Refuse("is true, but act-order is not supported");
  }
  return std::make_unique<GptqLayout>(scheme);
}

}  // namespace nibble
