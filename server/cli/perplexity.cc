// `nibble perplexity`: scores a text with a model, and compares the model with a reference.
#include "engine/evaluate/perplexity.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "engine/model/open_model.h"
#include "engine/text/user_text.h"
#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/fetch_model.h"
#include "server/cli/progress_line.h"
#include "server/cli/serve_flags.h"

namespace nibble {
namespace {

constexpr int kDefaultScoredContext = 512;

struct PerplexityFlags {
  std::string model;
  std::string file;
  std::string revision;
  std::string reference;
  Quantization quantization = Quantization::kNone;
  int context = 0;  // 0: the default, or as much of it as the models have.
  BackendOptions backend;
};

int ChooseScoredContext(int asked, int longest) {
  if (asked <= longest) return asked > 0 ? asked : std::min(kDefaultScoredContext, longest);
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("--context is {}, but the model's context is {} tokens", asked, longest));
}

void PrintEvaluation(const Evaluation& evaluation) {
  std::cout << fmt::format("tokens scored:        {}\n", evaluation.num_tokens)
            << fmt::format("perplexity:           {:.4f}\n", evaluation.perplexity);
  if (!evaluation.comparison) return;
  const Comparison& comparison = *evaluation.comparison;
  std::cout << fmt::format("reference perplexity: {:.4f}\n", comparison.reference_perplexity)
            << fmt::format("KL divergence:        {:.5f} +- {:.5f}\n", comparison.kl_divergence,
                           comparison.kl_standard_error)
            << fmt::format("top-1 agreement:      {:.4f}\n", comparison.top1_agreement);
}

void MeasurePerplexity(const PerplexityFlags& flags) {
  const std::string text = ReadUserText(flags.file);
  const int wanted = flags.context > 0 ? flags.context : kDefaultScoredContext;
  const OpenedModel opened =
      OpenModel(FetchModel(flags.model, flags.revision),
                {.quantization = flags.quantization, .served_context = wanted});
  spdlog::info("model: {}", opened.model.description);
  int longest = opened.model.max_context;
  std::optional<OpenedModel> other;
  if (!flags.reference.empty()) {
    other =
        OpenModel(FetchModel(flags.reference, flags.reference == flags.model ? flags.revision : ""),
                  {.served_context = wanted});
    spdlog::info("reference: {}", other->model.description);
    longest = std::min(longest, other->model.max_context);
    if (other->tokenizer.Encode(text, false) != opened.tokenizer.Encode(text, false)) {
      throw Error(ErrorKind::kInvalidArgument,
                  "the model and the reference cut the text into different tokens, so their "
                  "predictions cannot be compared");
    }
  }
  const std::vector<TokenWindow> windows =
      CutIntoWindows(opened.tokenizer, text, ChooseScoredContext(flags.context, longest));
  if (windows.empty()) {
    throw Error(ErrorKind::kInvalidArgument,
                flags.file + " is too short: there must be a token to read and one to predict");
  }

  // What trades accuracy for room is the model's alone.
  std::optional<EvaluatedModel> reference;
  if (other) {
    reference.emplace(EvaluatedModel{other->model.program, flags.backend});
    reference->options.fp8_kv_cache = false;
  }
  ProgressLine line("scoring");
  PrintEvaluation(Evaluate({opened.model.program, flags.backend}, reference ? &*reference : nullptr,
                           windows, [&](double share) { line.Show(share); }));
}

}  // namespace

void AddPerplexityCommand(CLI::App& program) {
  const auto flags = std::make_shared<PerplexityFlags>();
  CLI::App& command = *program.add_subcommand(
      "perplexity", "Measure how well a model predicts a text, and how far it is from another");
  command.add_option("model", flags->model, "Any model that `nibble serve` takes")->required();
  command.add_option("file", flags->file, "The text")->required();
  AddRevisionFlag(command, flags->revision);
  command.add_option("--reference", flags->reference, "Compare with this model, as it is stored")
      ->type_name("MODEL");
  AddQuantizationFlag(command, flags->quantization);
  command
      .add_option("--context", flags->context, "Tokens in each window of the text; 512 by default")
      ->check(CLI::Range(2, 1 << 30).description(""))
      ->type_name("N");
  AddDeviceFlags(command, flags->backend);
  // The cache holds one window, so there is nothing to size.
  command.remove_option(command.get_option("--kv-cache-tokens"));
  command.remove_option(command.get_option("--gpu-memory-utilization"));
  command.callback([flags] { MeasurePerplexity(*flags); });
}

}  // namespace nibble
