#include "engine/checkpoint/gptq.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "engine/checkpoint/act_order.h"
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
  GptqLayout(const TransposedScheme& scheme, bool act_order)
      : scheme_(scheme), act_order_(act_order) {}

  std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer, int rows,
                                           int cols) const override {
    if (!store.Has(layer + ".qweight")) return nullptr;
    auto weights = std::make_shared<GptqWeights>(store, layer, rows, cols, scheme_);
    ExcuseZeroBias(store, layer + ".bias");
    if (!act_order_ && !store.Has(layer + ".g_idx")) return weights;
    return SortColumnsByGroup(weights, TakePackedWords(store, layer + ".g_idx", {cols}));
  }

  WeightFormat PromisedFormat(int cols) const override { return scheme_.Format(cols); }

 private:
  TransposedScheme scheme_;
  bool act_order_;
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
  const bool act_order =
      setting("desc_act").BoolOr(false) && scheme.group_size > 0 && !static_groups;
  return std::make_unique<GptqLayout>(scheme, act_order);
}

}  // namespace nibble
