#include "engine/quantize/checkpoint_writer.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "engine/base/files.h"
#include "engine/checkpoint/quantize.h"
#include "engine/checkpoint/staged_folder.h"
#include "engine/checkpoint/tensor_store.h"
#include "engine/model/adapter.h"

namespace nibble::quantize {
namespace {

constexpr int kLevelsPerWord = 8;

// Files and folders whose names start so are carried along.
constexpr std::string_view kCarriedNames[] = {"tokenizer",
                                              "special_tokens_map.",
                                              "added_tokens.",
                                              "vocab.",
                                              "merges.",
                                              "chat_template.",
                                              "additional_chat_templates",
                                              "generation_config.",
                                              "preprocessor_config.",
                                              "processor_config.",
                                              "LICENSE",
                                              "NOTICE",
                                              "USE_POLICY"};

// Parts of a multimodal model that are no part of its program, and stay plain.
constexpr const char* kImageModules[] = {"vision_tower", "multi_modal_projector"};

std::map<std::string, TensorShape> LinearShapes(const Program& program) {
  std::map<std::string, TensorShape> shapes;
  for (const LoraSite& site : LoraSites(program)) {
    shapes[site.name] = TensorShape{site.rows, site.cols};
  }
  return shapes;
}

std::map<std::string, Tensor> TensorsBesides(const std::filesystem::path& source,
                                             const std::map<std::string, TensorShape>& layers) {
  std::map<std::string, Tensor> tensors = TensorStore(source).tensors();
  for (const auto& [site, shape] : layers) {
    if (tensors.erase(site + ".weight") == 0) {
      throw Error(ErrorKind::kInternal, site + " is not the checkpoint's name for a layer");
    }
  }
  return tensors;
}

std::vector<PlannedTensor> PlanTensors(const std::map<std::string, TensorShape>& layers,
                                       const std::map<std::string, Tensor>& rest,
                                       const WeightFormat& format) {
  std::vector<PlannedTensor> plan;
  plan.reserve(rest.size() + 4 * layers.size());
  for (const auto& [name, tensor] : rest) {
    plan.push_back({name, tensor.dtype, tensor.shape, tensor.size_bytes});
  }
  const char* scale_type = format.type == DType::kF16 ? "F16" : "BF16";
  for (const auto& [site, shape] : layers) {
    const int64_t rows = shape[0];
    const int64_t groups = shape[1] / format.group_size;
    const size_t num_levels = rows * shape[1];
    const size_t num_scales = rows * groups;
    plan.push_back(
        {site + ".weight_packed", "I32", {rows, shape[1] / kLevelsPerWord}, num_levels / 2});
    plan.push_back({site + ".weight_scale", scale_type, {rows, groups}, num_scales * 2});
    plan.push_back(
        {site + ".weight_zero_point", "I32", {rows / kLevelsPerWord, groups}, num_scales / 2});
    plan.push_back({site + ".weight_shape", "I64", {2}, 2 * sizeof(int64_t)});
  }
  return plan;
}

// Not copy_file, which would also copy the permissions of a read-only cache.
void CopyEntry(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::filesystem::is_directory(from)) {
    std::filesystem::create_directory(to);
    for (const auto& entry : std::filesystem::directory_iterator(from)) {
      if (entry.is_regular_file()) CopyEntry(entry.path(), to / entry.path().filename());
    }
    return;
  }
  std::ifstream in(from, std::ios::binary);
  if (!in) {
    const std::string cause = std::generic_category().message(errno);
    throw Error(ErrorKind::kBadModel, "cannot read " + from.string() + ": " + cause);
  }
  std::ofstream out(to, std::ios::binary);
  if (in.peek() != EOF) out << in.rdbuf();
  out.close();
  if (!out || in.peek() != EOF) RefuseWrite(to, errno);
}

nlohmann::json CompressionSettings(int group_size, bool calibrated,
                                   const std::map<std::string, Tensor>& rest) {
  nlohmann::json settings = nlohmann::json::parse(R"({
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {
      "targets": ["Linear"],
      "input_activations": null,
      "output_activations": null,
      "weights": {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": false,
                  "dynamic": false, "actorder": null}}}})");
  nlohmann::json& weights = settings["config_groups"]["group_0"]["weights"];
  weights["group_size"] = group_size;
  if (calibrated) weights["actorder"] = "weight";  // Rounded in another order, but not stored so.
  for (const std::string part : kImageModules) {
    const auto is_of_part = [&](const auto& entry) {
      return entry.first.find(part) != std::string::npos;
    };
    if (std::any_of(rest.begin(), rest.end(), is_of_part)) {
      settings["ignore"].push_back("re:.*" + part + ".*");
    }
  }
  return settings;
}

}  // namespace

CheckpointWriter::CheckpointWriter(std::filesystem::path source, const Program& program,
                                   const WeightFormat& format, std::filesystem::path target)
    : source_(std::move(source)),
      target_(std::move(target)),
      format_(format),
      layers_(LinearShapes(program)),
      rest_(TensorsBesides(source_, layers_)),
      file_(target_ / "model.safetensors", PlanTensors(layers_, rest_, format)) {}

void CheckpointWriter::CopyRest(const Workers& workers) {
  for (const auto& entry : std::filesystem::directory_iterator(source_)) {
    const std::string name = entry.path().filename();
    const auto starts_name = [&](std::string_view start) { return name.starts_with(start); };
    if (std::any_of(std::begin(kCarriedNames), std::end(kCarriedNames), starts_name)) {
      CopyEntry(entry.path(), target_ / name);
    }
  }
  constexpr size_t kPieceBytes = 1 << 20;
  std::vector<uint8_t> piece;
  for (const auto& [name, tensor] : rest_) {
    for (size_t offset = 0; offset < tensor.size_bytes; offset += kPieceBytes) {
      workers.ThrowIfStopped();
      piece.resize(std::min(kPieceBytes, tensor.size_bytes - offset));
      tensor.Read(offset, piece.size(), piece.data());
      file_.Append(name, piece);
    }
  }
  for (const auto& [site, shape] : layers_) file_.Append(site + ".weight_shape", shape);
}

// The layout stores signed levels plus 8, which are our unsigned ones. Zero points are packed down
// the rows.
void CheckpointWriter::Append(const std::string& site, const RoundedMatrix& matrix) {
  const size_t groups = format_.NumGroups(matrix.cols());
  std::vector<uint16_t> scales(matrix.scales.size());
  std::vector<uint32_t> zeros(matrix.zeros.size() / kLevelsPerWord);
  for (int row = 0; row < matrix.rows(); ++row) {
    for (size_t group = 0; group < groups; ++group) {
      const size_t at = row * groups + group;
      StoreAs(format_.type, scales.data(), at, matrix.scales[at]);
      zeros[row / kLevelsPerWord * groups + group] |= uint32_t{matrix.zeros[at]}
                                                      << (row % kLevelsPerWord * 4);
    }
  }
  file_.Append(site + ".weight_packed", matrix.values);
  file_.Append(site + ".weight_scale", scales);
  file_.Append(site + ".weight_zero_point", zeros);
}

void CheckpointWriter::Finish(int64_t calibration_tokens) {
  file_.Close();
  nlohmann::json config = ReadJsonFile(source_ / "config.json");
  config.erase("auto_map");  // It names Python files, and transformers has these families itself.
  config["quantization_config"] =
      CompressionSettings(format_.group_size, calibration_tokens > 0, rest_);
  config["nibble"] = {{"format_version", kQuantizedFormatVersion},
                      {"calibration_tokens", calibration_tokens}};
  std::ofstream file(target_ / "config.json");
  file << config.dump(2) << '\n';
  file.close();
  if (!file) RefuseWrite(target_ / "config.json", errno);
}

}  // namespace nibble::quantize
