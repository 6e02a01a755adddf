#include "server/cli/tuning_flags.h"

#include <spdlog/spdlog.h>

#include <charconv>
#include <csignal>
#include <cstdlib>
#include <map>
#include <string>

#include "engine/training/dataset.h"
#include "server/cli/format_bytes.h"
#include "server/tuning/fingerprint.h"

namespace nibble {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 60;

int64_t ParseByteSize(const std::string& flag, const std::string& text, int64_t largest) {
  const std::map<std::string, double> units = {
      {"", 1},      {"b", 1},         {"kb", 1e3},      {"mb", 1e6},      {"gb", 1e9},
      {"tb", 1e12}, {"kib", 1 << 10}, {"mib", 1 << 20}, {"gib", 1 << 30}, {"tib", 0x1p40}};
  double number = 0;
  const char* const end = text.data() + text.size();
  const std::string suffix = CLI::detail::to_lower(
      CLI::detail::trim_copy({std::from_chars(text.data(), end, number).ptr, end}));
  // The B may be left out, as Kubernetes does.
  const auto unit = units.find(units.contains(suffix) ? suffix : suffix + "b");
  const double bytes = unit == units.end() ? 0 : number * unit->second;
  if (!(bytes >= 1)) {
    throw CLI::ValidationError(flag + " must be a size such as 500MB or 1.5GiB, not " + text);
  }
  if (bytes > static_cast<double>(largest)) {
    throw CLI::ValidationError(fmt::format("{} must be at most {} bytes", flag, largest));
  }
  return static_cast<int64_t>(bytes);
}

template <typename Size>
void AddSizeFlag(CLI::App& command, const std::string& flag, Size& value, int64_t largest,
                 const std::string& help) {
  const auto set = [flag, &value, largest](const std::string& text) {
    value = ParseByteSize(flag, text, largest);
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("SIZE");
}

std::filesystem::path DefaultStateFolder() {
  // In order: systemd's StateDirectory=, then the XDG rules, which ignore a relative path.
  const std::pair<const char*, const char*> places[] = {
      {"STATE_DIRECTORY", ""}, {"XDG_STATE_HOME", "nibble"}, {"HOME", ".local/state/nibble"}};
  for (const auto& [variable, below] : places) {
    const char* const value = std::getenv(variable);
    if (value != nullptr && value[0] == '/') return std::filesystem::path(value) / below;
  }
  throw CLI::ValidationError("--enable-fine-tuning needs --state-dir, since HOME is not set");
}

}  // namespace

void AddTuningFlags(CLI::App& command, ServeFlags& flags) {
  TuningFlags& tuning = flags.tuning;
  command.option_defaults()->group("Fine-tuning");
  command.add_flag("--enable-fine-tuning,!--no-enable-fine-tuning", tuning.enabled,
                   "Take files and fine-tuning jobs, and serve the models that they make");
  command
      .add_option("--state-dir", tuning.state_folder,
                  "Where they are kept; by default, ~/.local/state/nibble")
      ->type_name("FOLDER");
  AddSizeFlag(command, "--training-memory", tuning.memory_bytes, kLargestSize,
              "Kept from the KV cache for training; by default, chosen for the device");
  const auto set_slice = [&flags](double milliseconds) {
    if (!(milliseconds > 0 && milliseconds <= 10000)) {
      throw CLI::ValidationError("--training-slice-ms must be above 0 and at most 10000");
    }
    flags.engine.slice_seconds = milliseconds / 1000;
  };
  command
      .add_option_function<double>(
          "--training-slice-ms", set_slice,
          "What training may add between two tokens; by default, chosen for the device")
      ->type_name("N");
  AddSizeFlag(command, "--max-upload-size", flags.http.max_upload_bytes, kMaxTrainingFileBytes,
              "Of one upload; by default, 256MiB");
  AddSizeFlag(command, "--max-storage-size", tuning.max_storage_bytes, kLargestSize,
              "Of all files and tuned models; by default, 20GiB");
}

std::unique_ptr<tuning::Store> PrepareTuning(ServeFlags& flags) {
  const TuningFlags& asked = flags.tuning;
  if (!asked.enabled) return nullptr;
  std::signal(SIGXFSZ, SIG_IGN);  // A file past `ulimit -f` fails its write, and not the server.
  flags.backend.training_bytes = asked.memory_bytes;
  return std::make_unique<tuning::Store>(
      asked.state_folder.empty() ? DefaultStateFolder() : std::filesystem::path(asked.state_folder),
      asked.max_storage_bytes);
}

std::unique_ptr<Tuner> StartTuner(tuning::Store* store, const ServeFlags& flags,
                                  const std::filesystem::path& path, const ServedModel& model,
                                  Service& service) {
  if (store == nullptr) return nullptr;
  const BackendInfo& info = model.engine->info();
  const double asked_slice = flags.engine.slice_seconds;
  spdlog::info("training: {} of memory, in slices of {:.3g} ms", FormatBytes(info.training_bytes),
               1000 * (asked_slice > 0 ? asked_slice : info.training_slice_seconds));
  return std::make_unique<Tuner>(
      *store, TunableModel{*model.engine, model.tokenizer, model.chat_template, service.adapters(),
                           model.end_tokens, flags.service.model_names, flags.model,
                           tuning::FingerprintOf(path)});
}

}  // namespace nibble
