#include "engine/checkpoint/compressed_tensors.h"

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "engine/checkpoint/act_order.h"

namespace nibble {
namespace {

constexpr int kPackedWordBits = 32;

// Levels and zero points are stored with 2^(bits - 1) added, from the low bits of each word up, so
// a row of `weight_packed` is a row of our values as it stands.
class CompressedWeights final : public WeightSource {
 public:
  CompressedWeights(int rows, int cols, WeightFormat format, Tensor levels, Tensor scales,
                    std::optional<Tensor> zeros)
      : WeightSource(rows, cols, format),
        levels_(std::move(levels)),
        scales_(std::move(scales)),
        zeros_(std::move(zeros)) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    if (begin == end) return;
    const size_t row_bytes = format().RowBytes(cols());
    const size_t groups = format().NumGroups(cols());
    levels_.Read(begin * row_bytes, (end - begin) * row_bytes, out.values);
    scales_.ReadFloats(begin * groups, (end - begin) * groups, out.scales);
    if (zeros_) {
      UnpackZeros(*zeros_, begin, end, out.zeros);
    } else {
      std::memset(out.zeros, 1 << (format().bits - 1), (end - begin) * groups);
    }
  }

 private:
  // Zero points are packed down the rows: a word holds one group of several consecutive rows.
  void UnpackZeros(const Tensor& zeros, int begin, int end, uint8_t* out) const {
    const int bits = format().bits;
    const int rows_per_word = kPackedWordBits / bits;
    const size_t groups = format().NumGroups(cols());
    const int first = begin / rows_per_word;
    const int last = (end - 1) / rows_per_word;
    std::vector<uint32_t> words((last - first + 1) * groups);
    zeros.Read(first * groups * sizeof(uint32_t), words.size() * sizeof(uint32_t), words.data());
    for (int row = begin; row < end; ++row) {
      const uint32_t* source = &words[(row / rows_per_word - first) * groups];
      const int shift = row % rows_per_word * bits;
      for (size_t i = 0; i < groups; ++i) *out++ = (source[i] >> shift) & ((1 << bits) - 1);
    }
  }

  Tensor levels_;
  Tensor scales_;
  std::optional<Tensor> zeros_;
};

struct CompressionScheme {
  int bits = 0;
  int group_size = 0;  // 0: the whole row.
  bool has_zeros = false;
  bool act_order = false;

  int GroupSize(int cols) const { return group_size > 0 ? group_size : cols; }
  int64_t Words(int64_t levels) const {
    return (levels * bits + kPackedWordBits - 1) / kPackedWordBits;
  }
};

class CompressedTensorsLayout final : public PackedLayout {
 public:
  explicit CompressedTensorsLayout(std::vector<CompressionScheme> schemes)
      : schemes_(std::move(schemes)) {}

  std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer, int rows,
                                           int cols) const override {
    if (!store.Has(layer + ".weight_packed")) return nullptr;
    const CompressionScheme& scheme = SchemeOf(store, layer, rows, cols);
    const int group_size = scheme.GroupSize(cols);
    Tensor levels = TakePackedWords(store, layer + ".weight_packed", {rows, scheme.Words(cols)});
    CheckWholeGroups(levels, cols, group_size);
    const int groups = cols / group_size;
    Tensor scales = store.Take(layer + ".weight_scale", {rows, groups});
    std::optional<Tensor> zeros;
    if (scheme.has_zeros) {
      zeros = TakePackedWords(store, layer + ".weight_zero_point", {scheme.Words(rows), groups});
    }
    store.Take(layer + ".weight_shape", {2});  // It repeats what the shapes above have shown.
    const WeightFormat format{scheme.bits, group_size, scheme.has_zeros, scales.FloatType()};
    auto weights = std::make_shared<CompressedWeights>(rows, cols, format, std::move(levels),
                                                       std::move(scales), std::move(zeros));
    if (!scheme.act_order && !store.Has(layer + ".weight_g_idx")) return weights;
    return SortColumnsByGroup(weights, TakePackedWords(store, layer + ".weight_g_idx", {cols}));
  }

  WeightFormat PromisedFormat(int cols) const override {
    const CompressionScheme& scheme = schemes_.front();
    return {scheme.bits, scheme.GroupSize(cols), scheme.has_zeros};
  }

 private:
  // A layer's tensors show which scheme wrote them, so `targets` and `ignore`, which are Python
  // patterns and class names, need not be read. If none fits, the first says what is wrong.
  const CompressionScheme& SchemeOf(const TensorStore& store, const std::string& layer, int rows,
                                    int cols) const {
    for (const CompressionScheme& scheme : schemes_) {
      const TensorShape levels{rows, scheme.Words(cols)};
      const TensorShape scales{rows, cols / scheme.GroupSize(cols)};
      if (store.Peek(layer + ".weight_packed").shape == levels &&
          store.Peek(layer + ".weight_scale").shape == scales &&
          store.Has(layer + ".weight_zero_point") == scheme.has_zeros &&
          store.Has(layer + ".weight_g_idx") == scheme.act_order) {
        return scheme;
      }
    }
    return schemes_.front();
  }

  std::vector<CompressionScheme> schemes_;
};

void RefuseIfSet(const JsonNode& setting, const std::string& feature) {
  if (!setting.Keys().empty()) setting.Refuse("is set, but " + feature + " is not supported");
}

// "weight" and "static" reorder columns only while calibrating; the others do so in the file.
bool ReadActOrder(const JsonNode& order) {
  if (!order.is_string()) return order.BoolOr(false);
  if (order.String() == "weight" || order.String() == "static") return false;
  if (order.String() == "group" || order.String() == "dynamic") return true;
  order.RefuseChoice("group, dynamic, weight, static");
}

int ReadCompressedGroupSize(const JsonNode& weights) {
  const JsonNode strategy = weights["strategy"];
  if (strategy.StringOr("group") == "channel") return 0;
  if (strategy.StringOr("group") != "group") strategy.RefuseChoice("group, channel");
  return ReadGroupSize(weights["group_size"]);
}

CompressionScheme ReadCompressionScheme(const JsonNode& group, const JsonNode& default_format) {
  const JsonNode format = group["format"].Or(default_format);
  if (format.String() != "pack-quantized") format.RefuseChoice("pack-quantized");
  RefuseIfSet(group["input_activations"], "quantizing activations");
  RefuseIfSet(group["output_activations"], "quantizing activations");

  const JsonNode weights = group["weights"];
  if (weights["type"].StringOr("int") != "int") weights["type"].RefuseChoice("int");
  const int bits = ReadPackedBits(weights["num_bits"]);
  return {bits, ReadCompressedGroupSize(weights), !weights["symmetric"].BoolOr(true),
          ReadActOrder(weights["actorder"])};
}

}  // namespace

std::unique_ptr<PackedLayout> MakeCompressedTensorsLayout(const JsonNode& settings) {
  RefuseIfSet(settings["kv_cache_scheme"], "a quantized KV cache");
  RefuseIfSet(settings["transform_config"], "transforming activations");
  const JsonNode sparsity = settings["sparsity_config"]["format"];
  if (sparsity.StringOr("dense") != "dense") sparsity.RefuseChoice("dense");

  const JsonNode groups = settings["config_groups"];
  std::vector<CompressionScheme> schemes;
  for (const std::string& name : groups.Keys()) {
    schemes.push_back(ReadCompressionScheme(groups[name], settings["format"]));
  }
  if (schemes.empty()) groups.Refuse("holds no scheme");
  return std::make_unique<CompressedTensorsLayout>(std::move(schemes));
}

}  // namespace nibble
