// `nibble quantize`: writes a 4-bit checkpoint of a 16-bit one.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "engine/checkpoint/hub/hub.h"
#include "engine/checkpoint/staged_folder.h"
#include "engine/model/open_model.h"
#include "engine/quantize/quantizer.h"
#include "engine/text/user_text.h"
#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/fetch_model.h"
#include "server/cli/format_bytes.h"
#include "server/cli/progress_line.h"

namespace nibble {
namespace {

constexpr int kCalibrationContext = 512;
constexpr int kMinCalibrationTokens = 256;

struct QuantizeFlags {
  std::string model;
  std::string revision;
  std::string output;
  std::optional<std::string> calibration_file;
  int calibration_tokens = 16384;
  QuantizeOptions options;
};

std::atomic<bool> quantize_interrupted = false;

// The work ends by an exception, which removes what it has written.
void CatchInterrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(number, [](int) { quantize_interrupted = true; });
    if (before == SIG_IGN) std::signal(number, SIG_IGN);  // As under nohup.
  }
  // These would end the process when the log's reader leaves, or at a limit on the size of files.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void RequireConfigFolder(const std::filesystem::path& source) {
  if (std::filesystem::exists(source / "config.json")) return;
  throw Error(ErrorKind::kInvalidArgument,
              source.string() +
                  " is not a folder with config.json; quantize the model's 16-bit "
                  "safetensors release");
}

// What the configuration alone can refuse is refused before the weights are downloaded.
std::filesystem::path FetchQuantizable(const QuantizeFlags& flags) {
  const std::filesystem::path outline =
      ResolveModelConfig(flags.model, flags.revision, HubOptions::FromEnvironment());
  RequireConfigFolder(outline);
  CheckQuantizable(OutlineModel(outline, Quantization::kNone).program, flags.options.group_size);
  return FetchModel(flags.model, flags.revision);
}

std::vector<TokenWindow> ChooseCalibration(const OpenedModel& opened, const std::string& text,
                                           const QuantizeFlags& flags) {
  const int context = std::min(kCalibrationContext, opened.model.max_context);
  std::vector<TokenWindow> windows =
      SpreadWindows(CutIntoWindows(opened.tokenizer, text, context), flags.calibration_tokens);
  const int64_t num_tokens = CountTokens(windows);
  if (num_tokens < kMinCalibrationTokens) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("{} is too short to calibrate on: it must have at least {} tokens, and "
                            "some thousands are better",
                            *flags.calibration_file, kMinCalibrationTokens));
  }
  spdlog::info("calibration: {} tokens", num_tokens);
  return windows;
}

void WriteQuantized(const QuantizeFlags& flags) {
  StagedFolder::CheckFree(flags.output);
  const std::string text = flags.calibration_file ? ReadUserText(*flags.calibration_file) : "";
  const std::filesystem::path source = FetchQuantizable(flags);
  const OpenedModel opened = OpenModel(source, {.served_context = kCalibrationContext});
  spdlog::info("model: {}", opened.model.description);

  QuantizeOptions options = flags.options;
  if (flags.calibration_file) options.calibration = ChooseCalibration(opened, text, flags);
  ProgressLine line("quantizing");
  options.progress = [&](double share) { line.Show(share); };
  options.stop = &quantize_interrupted;
  CatchInterrupts();
  QuantizeModel(source, opened.model.program, flags.output, options);
  const std::filesystem::path output = flags.output;
  spdlog::info("weights: {}",
               FormatBytes(std::filesystem::file_size(output / "model.safetensors")));
  std::cout << flags.output << '\n';
}

}  // namespace

void AddQuantizeCommand(CLI::App& program) {
  const auto flags = std::make_shared<QuantizeFlags>();
  CLI::App& command = *program.add_subcommand(
      "quantize", "Write a 4-bit checkpoint, in the compressed-tensors layout");
  command.add_option("model", flags->model, "A folder, or a Hugging Face name")->required();
  command.add_option("-o,--output", flags->output, "The folder to make")
      ->required()
      ->type_name("DIR");
  AddRevisionFlag(command, flags->revision);
  command
      .add_option("--group-size", flags->options.group_size,
                  "Weights that share a scale: a multiple of 32 that divides each layer's width")
      ->capture_default_str()
      ->type_name("N");
  CLI::Option* const calibration = command.add_option_function<std::string>(
      "--calibration", [flags](const std::string& file) { flags->calibration_file = file; },
      "Text like the model's work, on which to make up for rounding errors");
  calibration->type_name("FILE");
  command.add_option("--calibration-tokens", flags->calibration_tokens, "The most of it to use")
      ->check(CLI::Range(kMinCalibrationTokens, 1 << 30).description(""))
      ->needs(calibration)
      ->capture_default_str()
      ->type_name("N");
  command
      .add_option("--threads", flags->options.threads,
                  "CPU threads; by default, the cores that the process may use")
      ->check(CLI::Range(1, 1024).description(""))
      ->type_name("N");
  command.callback([flags] { WriteQuantized(*flags); });
}

}  // namespace nibble
