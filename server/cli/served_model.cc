#include "server/cli/served_model.h"

#include <spdlog/spdlog.h>

#include <future>
#include <utility>

#include "engine/model/open_model.h"
#include "server/cli/format_bytes.h"
#include "server/cli/sampling_flag.h"

namespace nibble {
namespace {

std::unique_ptr<Engine> StartEngine(const Model& model, const ServeFlags& flags) {
  const int asked_context = flags.backend.max_context;
  BackendOptions options = flags.backend;
  if (asked_context == 0) options.max_context = model.max_context;
  const Program& program = model.program;
  auto engine = std::make_unique<Engine>(MakeBackend(program, options), program.cache_windows,
                                         program.vocab_size, flags.engine);
  const BackendInfo& info = engine->info();
  if (info.max_context < asked_context) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("--max-model-len is {}, but the KV cache holds only {} tokens; lower "
                            "it, or raise --kv-cache-tokens or --gpu-memory-utilization",
                            asked_context, info.max_context));
  }
  spdlog::info("device: {}", info.device);
  spdlog::info("weights: {}", FormatBytes(info.weight_bytes));
  spdlog::info("KV cache: {} tokens, {}", int64_t{info.num_pages} * info.page_size,
               FormatBytes(info.kv_cache_bytes));
  spdlog::info("context: {} tokens{}", info.max_context,
               info.max_context < options.max_context
                   ? fmt::format(" (the model's {} do not fit the KV cache)", model.max_context)
                   : "");
  spdlog::info("a step: up to {} requests and {} tokens", info.max_sequences, info.max_step_tokens);
  return engine;
}

}  // namespace

ServedModel LoadServedModel(const std::filesystem::path& path, const ServeFlags& flags) {
  auto opening = std::async(std::launch::async, [&] {
    return OpenModel(path,
                     {flags.quantization, flags.backend.max_context, flags.chat_template_file});
  });
  // Asked now, so that the GPU's driver starts while the tokenizer is read.
  if (flags.backend.device != Device::kCpu) {
    if (const auto obstacle = WhyNoCuda()) spdlog::info("no GPU is used: {}", *obstacle);
  }

  OpenedModel opened = opening.get();
  const Model& model = opened.model;
  if (flags.backend.max_context > model.max_context) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("--max-model-len is {}, but the model's context is {} tokens",
                            flags.backend.max_context, model.max_context));
  }
  spdlog::info("model: {}", model.description);
  return {std::move(opened.tokenizer),  std::move(opened.chat_template),
          std::move(opened.end_tokens), Overridden(model.sampling, flags.sampling_overrides),
          LoraSites(model.program),     StartEngine(model, flags)};
}

}  // namespace nibble
