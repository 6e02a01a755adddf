#include "server/service/service.h"

#include <algorithm>
#include <ctime>
#include <iterator>
#include <limits>
#include <utility>

#include "engine/engine.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "server/metrics/metrics.h"
#include "server/service/engine_generation.h"
#include "server/service/keys.h"
#include "server/service/log.h"
#include "server/service/prompt_encoder.h"
#include "server/service/random_id.h"
#include "server/service/validate.h"
#include "server/service/worker_pool.h"

namespace nibble {
namespace {

constexpr size_t kLargeInputBytes = size_t{1} << 20;
constexpr size_t kMaxWaitingTasks = 4096;

// Extreme values are brought to where 32-bit arithmetic still gives what they mean.
SamplingParams SamplingOf(const GenerateRequest& request, const SamplingDefaults& defaults) {
  const double temperature = request.temperature.value_or(defaults.temperature.value_or(1));
  const double top_p = request.top_p.value_or(defaults.top_p.value_or(1));
  return {
      .temperature = temperature < 1e-5 ? 0 : static_cast<float>(std::min(temperature, 1e9)),
      .top_p = static_cast<float>(std::max(top_p, 1e-9)),
      .top_k = std::max(request.top_k.value_or(defaults.top_k.value_or(0)), 0),
      .min_p = static_cast<float>(request.min_p.value_or(defaults.min_p.value_or(0))),
      .presence_penalty = static_cast<float>(request.presence_penalty),
      .frequency_penalty = static_cast<float>(request.frequency_penalty),
      .repetition_penalty = static_cast<float>(
          request.repetition_penalty.value_or(defaults.repetition_penalty.value_or(1))),
      .logit_bias = {request.logit_bias.begin(), request.logit_bias.end()},
      .seed = request.seed.value_or(RandomBits()),
  };
}

// A grammar ends in an end token, so it overrules `ignore_eos`.
Request SettingsOf(const GenerateRequest& request, const ServiceOptions& options,
                   bool has_grammar) {
  std::vector<int32_t> stop_tokens = request.stop_token_ids;
  if (!request.ignore_eos || has_grammar) {
    stop_tokens.insert(stop_tokens.end(), options.end_tokens.begin(), options.end_tokens.end());
  }
  return {
      .max_tokens = request.max_tokens.value_or(std::numeric_limits<int>::max()),
      .min_tokens = request.min_tokens,
      .stop_tokens = std::move(stop_tokens),
      .sampling = SamplingOf(request, options.sampling),
      .num_top_logprobs = request.logprobs.value_or(-1),
      .num_prompt_top_logprobs = request.echo ? request.logprobs.value_or(-1) : -1,
      .cache_salt = request.cache_salt,
      .priority = request.priority,
  };
}

OutputRules RulesOf(const GenerateRequest& request) {
  return {
      .stops = std::vector<StopString>(request.stop.begin(), request.stop.end()),
      .min_tokens = request.min_tokens,
      .logprobs = request.logprobs,
      .echo = request.echo,
      .skip_special_tokens = request.skip_special_tokens,
      .include_stop = request.include_stop_str_in_output,
  };
}

// A 429 would have the client try again what even an idle server cannot take.
void RequireRoom(const GenerateRequest& request, int64_t max_requests) {
  const int64_t num_choices = std::ssize(request.prompts) * request.n;
  if (num_choices <= max_requests) return;
  RefuseField(request.n > 1 ? "n" : "prompt",
              "makes " + std::to_string(num_choices) + " choices, but this server holds " +
                  std::to_string(max_requests) + " at most: ask for fewer, or raise " +
                  "--max-queued-requests");
}

int LargestServedRank(const BackendInfo& backend) {
  return backend.max_adapters > 0 ? backend.max_adapter_rank : 0;
}

[[noreturn]] void RefuseModel(const std::vector<std::string>& names, const BackendInfo& backend) {
  std::string message = "that model is not served here; ask for `" + names.front() + "`";
  for (size_t i = 1; i < names.size(); ++i) message += " or `" + names[i] + "`";
  if (backend.max_adapters > 0) message += ", or for an adapter that /v1/models lists";
  throw Error(ErrorKind::kNotFound, message, "model");
}

}  // namespace

// Tokenizing megabytes, or reading an adapter, takes seconds that ordinary requests should not
// wait.
struct WorkerLanes {
  explicit WorkerLanes(int num_threads_each)
      : ordinary(num_threads_each, kMaxWaitingTasks),
        large(num_threads_each, kMaxWaitingTasks),
        reading(num_threads_each, kMaxWaitingTasks) {}

  WorkerPool ordinary;
  WorkerPool large;
  WorkerPool reading;
};

struct Service::State {
  Engine& engine;
  const Tokenizer& tokenizer;
  const PromptEncoder encoder;
  const ServiceOptions options;

  const ModelInfo model{options.model_names, engine.info().max_context,
                        engine.vocab_size(), engine.info().device,
                        std::time(nullptr),  encoder.DescribeToolFormat()};
  const KeyRing keys{options.api_keys, options.admin_keys};
  Metrics metrics{options.model_names.at(0), engine.info()};
  AdapterRegistry adapters{{.sites = options.lora_sites,
                            .base_names = options.model_names,
                            .max_rank = LargestServedRank(engine.info()),
                            .max_resident = engine.info().max_adapters}};
  OpenChannels open{};
  std::optional<WorkerLanes> workers{std::in_place, options.num_workers};
};

Service::Service(Engine& engine, const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                 ServiceOptions options)
    : state_(new State{engine,
                       tokenizer,
                       {tokenizer, chat_template, engine.vocab_size(), engine.info().max_context},
                       std::move(options)}) {}

// The last tasks still call this object.
Service::~Service() { state_->workers.reset(); }

void Service::CheckKey(std::string_view authorization) const { state_->keys.Check(authorization); }

void Service::CheckAdminKey(std::string_view authorization) const {
  state_->keys.CheckAdmin(authorization);
}

ListedModel Service::DescribeModel(std::string_view model) const {
  const std::vector<std::string>& names = state_->model.names;
  const auto found = model.empty() ? names.begin() : std::find(names.begin(), names.end(), model);
  if (found != names.end()) return {*found, state_->model.created};
  if (std::optional<ListedModel> adapter = state_->adapters.Describe(model)) return *adapter;
  RefuseModel(names, state_->engine.info());
}

std::vector<ListedModel> Service::ListModels() const {
  std::vector<ListedModel> models;
  for (const std::string& name : model().names) models.push_back({name, model().created});
  for (ListedModel& adapter : state_->adapters.List()) models.push_back(std::move(adapter));
  return models;
}

AdapterRegistry& Service::adapters() { return state_->adapters; }
bool Service::runtime_adapters() const { return state_->options.runtime_adapters; }

void Service::Post(std::function<void()> task, size_t input_bytes) {
  WorkerLanes& lanes = *state_->workers;
  (input_bytes < kLargeInputBytes ? lanes.ordinary : lanes.large).Post(std::move(task));
}

void Service::PostReading(std::function<void()> task) {
  state_->workers->reading.Post(std::move(task));
}

std::unique_ptr<Generation> Service::Generate(const GenerateRequest& request) {
  ValidateOptions(request, model().vocab_size);
  RequireRoom(request, state_->engine.max_requests());
  const ListedModel served = DescribeModel(request.model);
  Job job{.id = RandomId(),
          .request_id = request.request_id,
          .model = served.name,
          .arrival = std::chrono::steady_clock::now(),
          .choices_per_prompt = request.n,
          .rules = RulesOf(request)};
  bool has_grammar = false;
  for (const Prompt& prompt : request.prompts) {
    job.prompts.push_back(state_->encoder.Encode(prompt, request));
    has_grammar |= job.prompts.back().grammar != nullptr;
  }
  job.settings = SettingsOf(request, state_->options, has_grammar);
  if (!served.parent.empty()) {
    job.settings.adapter = state_->adapters.Acquire(served.name);
    if (!job.settings.adapter) RefuseModel(model().names, state_->engine.info());
  }
  auto generation =
      std::make_unique<EngineGeneration>(std::move(job), state_->tokenizer, state_->metrics,
                                         state_->open, state_->options.max_unread_tokens);
  generation->Submit(state_->engine);
  return generation;
}

std::vector<int32_t> Service::Tokenize(const Prompt& prompt) const {
  return state_->encoder.Tokenize(prompt);
}

std::string Service::Detokenize(std::span<const int32_t> tokens) const {
  ValidateTokens(tokens, model().vocab_size, "tokens");
  return state_->tokenizer.Decode(tokens, /*skip_special_tokens=*/false);
}

void Service::NoteRefusal(ErrorKind kind, std::string_view request_id, std::string_view route) {
  state_->metrics.CountRefusal(kind);
  LogRequest("refused",
             {{"request_id", request_id}, {"route", route}, {"reason", RefusalReason(kind)}});
}

const ModelInfo& Service::model() const { return state_->model; }

std::string_view Service::TokenBytes(int32_t token) const {
  return state_->tokenizer.TokenBytes(token);
}

std::optional<std::string> Service::WhyNotAlive() const {
  const EngineStats stats = state_->engine.stats();
  if (stats.failure) return "the engine has failed: " + *stats.failure;
  const bool has_work = stats.num_running + stats.num_waiting + stats.num_sliced_tasks > 0;
  const auto stall = std::chrono::steady_clock::now() - stats.last_progress;
  if (has_work && stall > state_->options.max_stall) return "the engine has stopped making steps";
  return std::nullopt;
}

std::optional<std::string> Service::WhyNotReady() const {
  if (withdrawn()) return "the server is shutting down";
  return WhyNotAlive();
}

std::string Service::MetricsText() const { return state_->metrics.Render(state_->engine.stats()); }

void Service::Withdraw() { state_->open.Withdraw(); }
bool Service::withdrawn() const { return state_->open.withdrawn(); }

int Service::Drain(std::chrono::milliseconds grace) { return state_->open.Drain(grace); }

}  // namespace nibble
