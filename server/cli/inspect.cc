// `nibble inspect`: says what a model is and what memory it needs, or why it cannot be served.
#include <spdlog/fmt/fmt.h>

#include <filesystem>
#include <iostream>
#include <memory>
#include <set>
#include <string>
#include <system_error>

#include "engine/base/error.h"
#include "engine/base/gguf_names.h"
#include "engine/checkpoint/gguf/file.h"
#include "engine/checkpoint/hub/hub.h"
#include "engine/checkpoint/tensor_store.h"
#include "engine/model/open_model.h"
#include "kernels/cpu/attention.h"
#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/format_bytes.h"
#include "server/cli/serve_flags.h"

namespace nibble {
namespace {

struct InspectFlags {
  std::string model;
  std::string revision;
  Quantization quantization = Quantization::kNone;
};

// As compactly as the format allows; a back end may take a little more.
int64_t StoredRowBytes(const WeightFormat& format, int cols) {
  if (!format.quantized()) return format.RowBytes(cols);
  const int num_fields = format.has_offsets ? 2 : 1;
  const int groups = format.NumGroups(cols);
  const int factors = format.two_level ? cols / kSuperGroupCols : groups;
  const int step_bits = num_fields * (format.has_offsets ? 6 : 8);  // As in GGUF's K formats.
  const int group_bits = (format.two_level ? step_bits : 0) + (format.has_zeros ? 8 : 0);
  return cols / 8 * format.bits + factors * num_fields * SizeOf(format.type) +
         groups * group_bits / 8;
}

// Without the padding that a back end adds.
int64_t MatrixBytes(const Program& program) {
  std::set<Weights> matrices;
  for (const Op& op : program.ops) {
    if (const auto* embed = std::get_if<EmbedOp>(&op)) matrices.insert(embed->table);
    if (const auto* linear = std::get_if<LinearOp>(&op)) matrices.insert(linear->weights);
    if (const auto* logits = std::get_if<LogitsOp>(&op)) matrices.insert(logits->head);
  }
  int64_t bytes = 0;
  for (const Weights& matrix : matrices) {
    bytes += matrix->rows() * StoredRowBytes(matrix->format(), matrix->cols());
  }
  return bytes;
}

// Refuses heads that no back end can run; the CPU takes every size that a GPU does.
int64_t CacheBytesPerToken(const Program& program) {
  int64_t bytes = 0;
  for (const Op& op : program.ops) {
    const auto* attention = std::get_if<AttentionOp>(&op);
    if (attention == nullptr) continue;
    const AttentionShape& shape = attention->shape;
    if (!cpu::IsSupportedHeadDim(shape.head_dim)) {
      throw Error(ErrorKind::kBadModel,
                  fmt::format("the head size is {}, but must be a multiple of 32 up to {}",
                              shape.head_dim, cpu::kMaxHeadDim));
    }
    bytes += 2 * sizeof(uint16_t) * shape.num_kv_heads * shape.head_dim;
  }
  return bytes;
}

std::filesystem::path LocateInspected(const InspectFlags& flags) {
  const std::filesystem::path named = flags.model;
  std::error_code ignored;
  if (named.filename() == "config.json" && std::filesystem::is_regular_file(named, ignored)) {
    return named.has_parent_path() ? named.parent_path() : ".";
  }
  return ResolveModelConfig(flags.model, flags.revision, HubOptions::FromEnvironment());
}

void Inspect(const InspectFlags& flags) {
  const std::filesystem::path path = LocateInspected(flags);
  // A folder of the hub's cache may hold a download that broke off, which is no fault of the model.
  const bool whole = path == flags.model && (TensorStore::IsIn(path) || FindGgufModel(path));
  const Model model =
      whole ? OpenModel(path, {flags.quantization}).model : OutlineModel(path, flags.quantization);
  std::string evidence = "its configuration, tensors, tokenizer and chat template";
  if (!whole) evidence = IsGgufFile(path) ? "its headers alone" : "its configuration alone";
  if (!whole && IsGgufFile(path)) OpenTokenizer(path);
  const int64_t token_bytes = CacheBytesPerToken(model.program);
  const double context_gigabytes = static_cast<double>(token_bytes) * model.max_context / 1e9;
  std::cout << fmt::format(
      "model:    {}\n"
      "context:  {} tokens\n"
      "weights:  {}\n"
      "KV cache: {} for 1000 tokens, {:.2f} GB for the whole context\n"
      "servable: yes, going by {}\n",
      model.description, model.max_context, FormatBytes(MatrixBytes(model.program)),
      FormatBytes(1000 * token_bytes), context_gigabytes, evidence);
}

}  // namespace

void AddInspectCommand(CLI::App& program) {
  const auto flags = std::make_shared<InspectFlags>();
  CLI::App& command =
      *program.add_subcommand("inspect", "Say what a model needs, and whether it can be served");
  command.add_option("model", flags->model, "A folder, its config.json, a GGUF file or a hub name")
      ->required();
  AddRevisionFlag(command, flags->revision);
  AddQuantizationFlag(command, flags->quantization);
  command.callback([flags] { Inspect(*flags); });
}

}  // namespace nibble
