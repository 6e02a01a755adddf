#include "server/cli/vllm_flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <map>
#include <string_view>

namespace nibble {
namespace {

// Flags that are treated alike. Their names are separated by spaces, and followed by "=" if they
// take a value, or by "=A|B" if only those values leave the meaning unchanged.
struct FlagGroup {
  const char* flags;
  const char* reason;
};

constexpr FlagGroup kIdleFlags[] = {
    {"enable-auto-tool-choice tool-call-parser= enable-reasoning reasoning-parser=",
     "tool calls and reasoning follow from the model's chat template"},
    {"guided-decoding-backend=", "structured output has one implementation"},
    {"trust-remote-code no-trust-remote-code", "no code of a model is ever run"},
    {"tensor-parallel-size=1 pipeline-parallel-size=1 data-parallel-size=1 "
     "distributed-executor-backend= disable-custom-all-reduce",
     "one process serves from one device"},
    {"enforce-eager no-enforce-eager compilation-config= max-seq-len-to-capture= "
     "max-cudagraph-capture-size= attention-backend= block-size=",
     "the kernels are chosen for the device"},
    {"enable-chunked-prefill no-enable-chunked-prefill async-scheduling no-async-scheduling "
     "num-scheduler-steps= scheduling-policy=fcfs|priority",
     "prompts are always run in chunks, by priority and then by arrival"},
    {"max-cpu-loras= lora-dtype= fully-sharded-loras",
     "loaded adapters stay in memory, and run in the model's type"},
    {"swap-space= cpu-offload-gb=0", "nothing is moved off the device"},
    {"speculative-config=", "speculation guesses from a request's own text, and changes no token"},
    {"disable-log-stats max-log-len= uvicorn-log-level= disable-uvicorn-access-log",
     "a request has one line of the log, without its prompt"},
    {"enable-prompt-tokens-details enable-request-id-headers", "every reply has them"},
    {"api-server-count= disable-frontend-multiprocessing disable-fastapi-docs",
     "the HTTP server is part of the one process"},
    {"load-format=auto|safetensors|gguf config-format=auto|hf tokenizer-mode=auto|hf|slow "
     "model-impl=auto|vllm chat-template-content-format=auto|string",
     "a model is read from Hugging Face's files or from GGUF"},
    {"task=auto|generate runner=auto|generate limit-mm-per-prompt= language-model-only",
     "text is generated from text"},
    {"generation-config=auto",
     "a request's defaults are those of the model's generation_config.json"},
    {"seed=0", "a request brings its own `seed`"},
    {"max-logprobs=20 logprobs-mode=raw_logprobs", "a request gets up to 20 of the raw model's"},
};

constexpr FlagGroup kRefusedFlags[] = {
    {"enable-expert-parallel", "mixtures of experts are not served"},
    {"tokenizer= tokenizer-revision= skip-tokenizer-init hf-overrides= rope-scaling= rope-theta= "
     "disable-sliding-window",
     "serve a folder whose files say so instead"},
    {"default-chat-template-kwargs=", "send `chat_template_kwargs` with each request"},
    {"download-dir=", "set HF_HUB_CACHE"},
    {"hf-token=", "set HF_TOKEN"},
    {"kv-cache-memory-bytes= num-gpu-blocks-override=", "use --kv-cache-tokens"},
    {"calculate-kv-scales kv-transfer-config= enable-sleep-mode", "leave it out"},
    {"ssl-ca-certs= ssl-cert-reqs= enable-ssl-refresh root-path= uds= middleware=",
     "put a proxy in front"},
};

constexpr std::pair<std::string_view, const char*> kShortFlags[] = {
    {"-tp", "--tensor-parallel-size"},
    {"-pp", "--pipeline-parallel-size"},
    {"-dp", "--data-parallel-size"},
    {"-q", "--quantization"}};

struct VllmFlag {
  explicit VllmFlag(const std::string& spelling) {
    const size_t equals = spelling.find('=');
    name = "--" + spelling.substr(0, equals);
    takes_value = equals != std::string::npos;
    if (takes_value) values = spelling.substr(equals + 1);
  }

  bool Allows(const std::string& value) const {
    const std::vector<std::string> allowed = CLI::detail::split(values, '|');
    return values.empty() || std::find(allowed.begin(), allowed.end(), value) != allowed.end();
  }

  std::string name;
  bool takes_value = false;
  std::string values;
};

// A switch that a variable or the file turns off is not seen. Values are never repeated to the
// user, since one may be a token.
void AddUnlisted(CLI::App& command, const VllmFlag& flag,
                 const std::function<void(const std::string&)>& seen) {
  const auto count = [seen](int64_t times) {
    if (times > 0) seen("");
  };
  CLI::Option* const option = flag.takes_value
                                  ? command.add_option_function<std::string>(flag.name, seen)
                                  : command.add_flag_function(flag.name, count);
  option->group("");
}

}  // namespace

void AddVllmFlags(CLI::App& command, std::vector<std::string>& notes) {
  for (const FlagGroup& group : kIdleFlags) {
    for (const std::string& spelling : CLI::detail::split(group.flags, ' ')) {
      const VllmFlag flag(spelling);
      AddUnlisted(command, flag, [flag, &group, &notes](const std::string& value) {
        if (!flag.Allows(value)) {
          throw CLI::ValidationError(flag.name + " can only be " + flag.values + ": " +
                                     group.reason);
        }
        notes.push_back(flag.name + " changes nothing: " + group.reason);
      });
    }
  }
  for (const FlagGroup& group : kRefusedFlags) {
    for (const std::string& spelling : CLI::detail::split(group.flags, ' ')) {
      const VllmFlag flag(spelling);
      AddUnlisted(command, flag, [flag, &group](const std::string&) {
        throw CLI::ValidationError(flag.name + " is not supported: " + group.reason);
      });
    }
  }
}

CLI::Validator PackedFormatAsNone(std::vector<std::string>& notes) {
  const auto respell = [&notes](std::string& word) {
    for (const char* format :
         {"awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf"}) {
      if (word != format) continue;
      notes.push_back("--quantization " + word +
                      " changes nothing: a model's files say how it is packed");
      word = "none";
    }
    return std::string();
  };
  return {respell, ""};
}

int ParseContextLength(const std::string& text) {
  constexpr double kMaxLength = 1e9;
  if (text == "auto" || text == "-1") return 0;
  const std::map<std::string, double> units = {
      {"", 1}, {"k", 1e3}, {"K", 1 << 10}, {"m", 1e6}, {"M", 1 << 20}};
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto unit = units.find({std::from_chars(text.data(), end, number).ptr, end});
  const double length = unit == units.end() ? 0 : number * unit->second;
  if (length >= 1 && length <= kMaxLength && std::abs(length - std::round(length)) < 1e-6) {
    return static_cast<int>(std::lround(length));
  }
  throw CLI::ValidationError(
      "--max-model-len must be a number of tokens such as 4096 or 32K, or auto, not " + text);
}

std::string UnquoteListItem(const std::string& item) {
  const size_t first = item.find('"');
  const size_t last = item.rfind('"');
  return first == last ? item : item.substr(first + 1, last - first - 1);
}

std::vector<std::string> RespellFlags(const CLI::App& program, std::vector<std::string> words) {
  const std::vector<const CLI::App*> chosen =
      program.get_subcommands([&words](const CLI::App* command) {
        return !words.empty() && command->check_name(words[0]);
      });
  if (chosen.empty()) return words;
  for (std::string& word : words) {
    if (word == "--") break;
    const size_t size = std::min(word.find('='), word.size());
    std::string name = word.substr(0, size);
    std::replace(name.begin(), name.end(), '_', '-');
    for (const auto& [short_name, long_name] : kShortFlags) {
      if (name == short_name) name = long_name;
    }
    if (name.starts_with("--") && chosen.front()->get_option_no_throw(name) != nullptr) {
      word.replace(0, size, name);
    }
  }
  return words;
}

}  // namespace nibble
