#include "engine/checkpoint/checkpoint.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/base/error.h"
#include "engine/checkpoint/awq.h"
#include "engine/checkpoint/compressed_tensors.h"
#include "engine/checkpoint/gguf/blocks.h"
#include "engine/checkpoint/gguf/configuration.h"
#include "engine/checkpoint/gguf/layout.h"
#include "engine/checkpoint/gptq.h"

namespace nibble {
namespace {

class StoredPlainWeights final : public WeightSource {
 public:
  explicit StoredPlainWeights(Tensor tensor)
      : WeightSource(tensor.shape[0], tensor.shape[1], {.type = tensor.FloatType()}),
        tensor_(std::move(tensor)) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    const size_t row_bytes = format().RowBytes(cols());
    tensor_.Read(begin * row_bytes, (end - begin) * row_bytes, out.values);
  }

 private:
  Tensor tensor_;
};

class OutlinedWeights final : public WeightSource {
 public:
  OutlinedWeights(const std::string& layer, int rows, int cols, WeightFormat format)
      : WeightSource(rows, cols, format) {
    if (!format.quantized() || (format.group_size % 32 == 0 && cols % format.group_size == 0)) {
      return;
    }
    throw Error(
        ErrorKind::kBadModel,
        fmt::format("{} has {} inputs in groups of {}; groups must be whole and a multiple of 32",
                    layer, cols, format.group_size));
  }

  void ReadRows(int /*begin*/, int /*end*/, const WeightRows& /*out*/) const override {
    throw Error(ErrorKind::kInternal, "the outline of a model has no weights to read");
  }
};

std::unique_ptr<PackedLayout> ChoosePackedLayout(const std::filesystem::path& folder,
                                                 const JsonNode& config) {
  // Early releases of compressed-tensors wrote the second name.
  const JsonNode settings = config["quantization_config"].Or(config["compression_config"]);
  // GPTQ's packers keep their settings in a file of their own too, and at first only there.
  const JsonNode own_file = JsonNode::ReadOptionalFile(folder / "quantize_config.json");
  if (!settings.Or(own_file).present()) return nullptr;
  const JsonNode method = settings.Or(own_file)["quant_method"];
  const std::string name = settings.present() ? method.String() : method.StringOr("gptq");
  if (name == "awq") return MakeAwqLayout(settings.Or(own_file));
  if (name == "gptq") return MakeGptqLayout(settings, own_file);
  if (name == "compressed-tensors") return MakeCompressedTensorsLayout(settings.Or(own_file));
  method.RefuseChoice("awq, gptq, compressed-tensors");
}

bool TensorsAreEqual(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  constexpr size_t kPieceBytes = 128 << 10;
  std::vector<char> piece_a(kPieceBytes);
  std::vector<char> piece_b(kPieceBytes);
  for (size_t offset = 0; offset < a.size_bytes; offset += kPieceBytes) {
    const size_t size = std::min(kPieceBytes, a.size_bytes - offset);
    a.Read(offset, size, piece_a.data());
    b.Read(offset, size, piece_b.data());
    if (std::memcmp(piece_a.data(), piece_b.data(), size) != 0) return false;
  }
  return true;
}

std::string DescribeWeightFormat(const WeightFormat& format) {
  if (format.quantized()) {
    return fmt::format("int{} in groups of {}{}", format.bits, format.group_size,
                       format.has_zeros ? " with zero points" : "");
  }
  if (format.type == DType::kF32) return "fp32";
  return format.type == DType::kF16 ? "fp16" : "bf16";
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const JsonNode& config,
                       Quantization quantization)
    : Checkpoint(ChoosePackedLayout(folder, config), ImpliedQuantization(config, quantization)) {
  store_.emplace(folder);
  store_->Discard(".rotary_emb.inv_freq");  // Older files store what the configuration implies.
}

Checkpoint::Checkpoint(const GgufFile& file, Quantization quantization)
    : Checkpoint(MakeGgufLayout(file), quantization) {
  store_.emplace(file.path(), file.tensors());
  // These have become part of the configuration.
  for (const char* name : {kGgufRopeFactors, kGgufShortRopeFactors, kGgufLongRopeFactors}) {
    store_->MakeOptional(name);
  }
  for (const auto& [name, tensor] : file.tensors()) {
    const WeightFormat& format = FindGgufType(tensor.dtype)->format;
    if (format.quantized()) format_names_.emplace_back(format, tensor.dtype);
  }
}

Checkpoint::Checkpoint(std::unique_ptr<PackedLayout> layout, Quantization quantization)
    : layout_(std::move(layout)), quantization_(quantization) {}

Checkpoint Checkpoint::Outline(const std::filesystem::path& folder, const JsonNode& config,
                               Quantization quantization, DType plain_type) {
  Checkpoint outline(ChoosePackedLayout(folder, config), ImpliedQuantization(config, quantization));
  outline.outline_type_ = plain_type;
  return outline;
}

std::shared_ptr<const WeightSource> Checkpoint::TakeLinear(const std::string& layer, int rows,
                                                           int cols) {
  auto weights = TakeMatrix(layer, rows, cols, /*is_linear=*/true);
  if (std::count(linear_formats_.begin(), linear_formats_.end(), weights->format()) == 0) {
    linear_formats_.push_back(weights->format());
  }
  return weights;
}

VocabularyWeights Checkpoint::TakeVocabulary(const std::string& embedding, const std::string& head,
                                             bool tied, int rows, int cols) {
  // A tied matrix may be stored under either name or both. If both are there and differ,
  // transformers unties them, and so do we.
  const std::string embedding_tensor = embedding + ".weight";
  const std::string head_tensor = head + ".weight";
  if (tied && store_ && store_->Has(embedding_tensor) && store_->Has(head_tensor)) {
    tied = TensorsAreEqual(store_->Peek(embedding_tensor), store_->Peek(head_tensor));
    if (tied) store_->Take(head_tensor, {rows, cols});
  }
  const bool only_head = tied && store_ && store_->Has(head_tensor);

  VocabularyWeights weights;
  weights.embedding = TakeMatrix(only_head ? head : embedding, rows, cols, /*is_linear=*/false);
  weights.head = tied ? weights.embedding : TakeMatrix(head, rows, cols, /*is_linear=*/false);
  head_format_ = weights.head->format();
  return weights;
}

std::vector<float> Checkpoint::TakeVector(const std::string& tensor, int size) {
  num_parameters_ += size;
  if (!store_) return {};
  return layout_ ? layout_->TakeVector(*store_, tensor, size)
                 : store_->Take(tensor, {size}).ToFloats();
}

std::string Checkpoint::Describe() const {
  const auto count = static_cast<double>(num_parameters_);
  constexpr double kRoundsToBillion = 999.5e6;
  std::string text = count >= kRoundsToBillion ? fmt::format("{:.1f}B", count / 1e9)
                                               : fmt::format("{:.3g}M", count / 1e6);
  text += " parameters";
  for (size_t i = 0; i < linear_formats_.size(); ++i) {
    const bool is_last_of_several = i > 0 && i + 1 == linear_formats_.size();
    text += (is_last_of_several ? " and " : ", ") + DescribeFormat(linear_formats_[i]);
  }
  if (linear_formats_ != std::vector{head_format_}) {
    text += ", head " + DescribeFormat(head_format_);
  }
  return text;
}

std::string Checkpoint::DescribeFormat(const WeightFormat& format) const {
  for (const auto& [named, name] : format_names_) {
    if (named == format) return name;
  }
  return DescribeWeightFormat(format);
}

std::shared_ptr<const WeightSource> Checkpoint::TakeStored(const std::string& layer, int rows,
                                                           int cols) {
  if (auto packed = layout_ ? layout_->Take(*store_, layer, rows, cols) : nullptr) return packed;
  return std::make_shared<StoredPlainWeights>(store_->Take(layer + ".weight", {rows, cols}));
}

std::shared_ptr<const WeightSource> Checkpoint::TakeMatrix(const std::string& layer, int rows,
                                                           int cols, bool is_linear) {
  num_parameters_ += int64_t{rows} * cols;
  // The embedding table and the head suffer most from rounding, so they keep eight bits.
  const Quantization quantization =
      is_linear || quantization_ == Quantization::kNone ? quantization_ : Quantization::kInt8;
  if (store_) return Quantize(TakeStored(layer, rows, cols), quantization, layer);
  // No files bound an outline's sizes, and its bytes must fit an int64_t.
  constexpr int64_t kMaxOutlinedParameters = 100'000'000'000'000;
  if (num_parameters_ > kMaxOutlinedParameters) {
    throw Error(ErrorKind::kBadModel,
                "the sizes in config.json come to more than 100 trillion parameters at " + layer);
  }
  const WeightFormat format =
      layout_ && is_linear ? layout_->PromisedFormat(cols) : WeightFormat{.type = outline_type_};
  return Quantize(std::make_shared<OutlinedWeights>(layer, rows, cols, format), quantization,
                  layer);
}

}  // namespace nibble
