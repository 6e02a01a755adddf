#include "server/cli/serve_flags.h"

#include <cstdlib>
#include <map>
#include <optional>

#include "server/cli/access_flags.h"
#include "server/cli/adapter_flags.h"
#include "server/cli/common_flags.h"
#include "server/cli/sampling_flag.h"
#include "server/cli/settings.h"
#include "server/cli/tuning_flags.h"
#include "server/cli/vllm_flags.h"

namespace nibble {
namespace {

constexpr int kMaxPort = 65535;
constexpr int kMaxCount = 1000000000;  // So that the sum of two counts still fits an int.

template <typename Number>
void AddNumber(CLI::App& command, const std::string& name, Number& value, int low, int high,
               const std::string& help) {
  CLI::Option* const option = command.add_option(name, value, help);
  option->check(CLI::Range(low, high).description(""))->type_name("N");
  if (value != 0) option->capture_default_str();
}

template <typename Value>
void AddChoice(CLI::App& command, const std::string& name, Value& value,
               const std::map<std::string, Value>& choices, const std::string& help) {
  const auto choose = [&value, choices](const std::string& word) { value = choices.at(word); };
  CLI::Option* const option = command.add_option_function<std::string>(name, choose, help);
  option->transform(CLI::IsMember(choices, CLI::ignore_case))->type_name("WORD");
  for (const auto& [word, meaning] : choices) {
    if (meaning == value) option->default_str(word);
  }
}

std::string CheckShare(const std::string& text) {
  const double share = std::strtod(text.c_str(), nullptr);
  return share > 0 && share <= 1 ? "" : "must be above 0 and at most 1, not " + text;
}

void AddModelFlags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("Model");
  command.add_option("model,--model", flags.model, "A folder, or a Hugging Face name");
  AddRevisionFlag(command, flags.revision);
  command
      .add_option("--served-model-name", flags.service.model_names,
                  "The names that requests may use; by default, the model as given")
      ->check(CheckNotEmpty);
  AddQuantizationFlag(command, flags.quantization);
  command.get_option("--quantization")->transform(PackedFormatAsNone(flags.notes));
  const auto set_context = [&flags](const std::string& text) {
    flags.backend.max_context = ParseContextLength(text);
  };
  command
      .add_option_function<std::string>(
          "--max-model-len", set_context,
          "Tokens of prompt and output; by default, as much of the model's context as fits")
      ->type_name("N");
  AddFileFlag(command, "--chat-template", flags.chat_template_file, "Use this Jinja template");
  AddSamplingFlag(command, flags.sampling_overrides);
}

void AddNetworkFlags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("Network");
  command.add_option("--host", flags.http.host, "The address to listen on")
      ->check(CheckNotEmpty)
      ->capture_default_str();
  AddNumber(command, "--port", flags.http.port, 0, kMaxPort, "For HTTP; 0 takes a free port");
  AddNumber(command, "--grpc-port", flags.grpc_port, 0, kMaxPort, "For gRPC; 0 takes a free port");
  AddNumber(command, "--max-connections", flags.max_connections, 1, kMaxCount,
            "HTTP connections, and gRPC calls; by default, 16384 or twice a full queue");
  command.add_option("--allowed-hosts", flags.http.allowed_hosts,
                     "Names that the Host header may carry besides localhost; * is any");
  command.add_option("--allowed-origins", flags.http.allowed_origins,
                     "Origins whose web pages may call the server (CORS); * is any");
  AddNumber(command, "--shutdown-delay", flags.shutdown_delay_seconds, 0, kMaxCount,
            "Seconds after SIGTERM or SIGINT for which it is unready, but still takes requests");
  AddNumber(command, "--shutdown-timeout", flags.shutdown_seconds, 0, kMaxCount,
            "Seconds that open requests then get to finish");
}

void AddSchedulingFlags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("Scheduling");
  AddNumber(command, "--max-num-seqs", flags.backend.max_sequences, 1, 1 << 16,
            "Requests that run at once; by default, chosen for the device");
  AddNumber(command, "--max-num-batched-tokens", flags.backend.max_step_tokens, 1, 1 << 20,
            "Tokens in a step; by default, chosen for the device");
  AddNumber(command, "--max-queued-requests", flags.engine.max_queued_requests, 0, kMaxCount,
            "Requests that may wait beyond --max-num-seqs; more get a 429");
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching",
                   flags.engine.prefix_caching,
                   "Reuse the pages of equal prefixes (on by default)");
  command.add_flag("--speculation,!--no-speculation", flags.engine.speculation,
                   "Guess repeated text ahead, with unchanged results (on by default)");
}

void AddLogFlags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("Log");
  AddChoice(command, "--log-level", flags.log_level,
            {{"debug", spdlog::level::debug},
             {"info", spdlog::level::info},
             {"warning", spdlog::level::warn},
             {"error", spdlog::level::err}},
            "The least level that is logged");
  AddChoice(command, "--log-format", flags.log_format,
            {{"text", LogFormat::kText}, {"json", LogFormat::kJson}}, "json is one object a line");
  command.add_flag("--enable-log-requests,!--no-enable-log-requests,!--disable-log-requests",
                   flags.log_requests, "A line for each request (on by default)");
}

}  // namespace

void AddQuantizationFlag(CLI::App& command, Quantization& quantization) {
  AddChoice(
      command, "--quantization", quantization,
      {{"none", Quantization::kNone}, {"int4", Quantization::kInt4}, {"int8", Quantization::kInt8}},
      "Quantize 16-bit weights while loading");
}

void AddDeviceFlags(CLI::App& command, BackendOptions& backend) {
  command.option_defaults()->group("Device");
  AddChoice(command, "--device", backend.device,
            {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
            "auto takes a GPU if there is one");
  AddChoice(command, "--dtype", backend.dtype,
            {{"auto", std::nullopt},
             {"half", DType::kF16},
             {"float16", DType::kF16},
             {"bfloat16", DType::kBF16}},
            "Of activations and the KV cache on a GPU");
  AddChoice(command, "--kv-cache-dtype", backend.fp8_kv_cache,
            {{"auto", false}, {"fp8", true}, {"fp8_e4m3", true}},
            "On a GPU, fp8 holds twice the tokens, less exactly; auto is --dtype");
  AddNumber(command, "--threads", backend.threads, 1, 1024,
            "CPU threads; by default, the cores that the process may use");
  AddNumber(command, "--kv-cache-tokens", backend.kv_cache_tokens, 1, kMaxCount,
            "The KV cache's capacity; by default, sized from free memory");
  command
      .add_option("--gpu-memory-utilization", backend.gpu_memory_utilization,
                  "The share of the GPU's memory to use")
      ->check(CheckShare)
      ->capture_default_str();
  command.add_flag("--portable-kernels", backend.portable_kernels,
                   "On a Hopper GPU, run the kernels of the other cards");
  command
      .add_option("--cpu-kernels", backend.cpu_kernels,
                  "amx, avx512, avx2, neondot, neon or portable; by default, the CPU's best")
      ->type_name("WORD");
}

void AddServeFlags(CLI::App& command, ServeFlags& flags) {
  AddFileFlag(command, "--config", flags.config_file, "A TOML file whose keys are these flags")
      ->configurable(false);
  AddModelFlags(command, flags);
  AddNetworkFlags(command, flags);
  AddAccessFlags(command, flags);
  AddDeviceFlags(command, flags.backend);
  AddSchedulingFlags(command, flags);
  AddAdapterFlags(command, flags);
  AddTuningFlags(command, flags);
  AddLogFlags(command, flags);
  AddVllmFlags(command, flags.notes);
  command.footer(
      "Every flag is also a variable: --max-model-len is NIBBLE_MAX_MODEL_LEN.\n"
      "A flag beats a variable, and a variable beats the file.\n"
      "Other flags of vLLM are accepted if they change nothing here, and refused if they would.");
}

void CompleteServeFlags(CLI::App& command, ServeFlags& flags) {
  ApplyEnvironment(command);
  if (!flags.config_file.empty()) ApplyConfigFile(command, flags.config_file);
  if (flags.model.empty()) {
    throw CLI::ValidationError("no model was given: nibble serve MODEL [flags]");
  }
  for (std::string& origin : flags.http.allowed_origins) origin = UnquoteListItem(origin);
  if (flags.service.model_names.empty()) flags.service.model_names = {flags.model};
  ReadAccessFiles(flags);
}

}  // namespace nibble
