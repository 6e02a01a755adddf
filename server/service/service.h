// Everything that serving needs but a wire format: keys, validation, templates, tokens, text,
// health and metrics. HTTP and gRPC are translations to and from this class.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/sampling_defaults.h"
#include "server/service/adapter_registry.h"
#include "server/service/generation.h"
#include "server/service/request.h"

namespace nibble {

class ChatTemplate;
class Engine;
class Tokenizer;

struct ServiceOptions {
  std::vector<std::string> model_names;  // At least one. The first labels the metrics.
  std::vector<int32_t> end_tokens;       // The model's: they end a reply unless `ignore_eos`.
  SamplingDefaults sampling;             // The model's, for what a request leaves unset.
  std::vector<std::string> api_keys;     // None: everybody is let in.
  std::vector<std::string> admin_keys;   // None: whoever is let in may also administer.
  std::vector<LoraSite> lora_sites;      // The model's.
  bool runtime_adapters = false;         // Whether clients may load and unload adapters.
  int num_workers = 2;
  // The engine counts as wedged when it has work and no step ends for this long.
  std::chrono::milliseconds max_stall = std::chrono::minutes(2);
  // A request fails when its client falls this far behind.
  int max_unread_tokens = 32768;
};

struct ModelInfo {
  std::vector<std::string> names;
  int max_model_len = 0;
  int vocab_size = 0;
  std::string device;
  int64_t created = 0;      // Unix time.
  std::string tool_format;  // For people: how the model is asked to call tools.
};

// All methods may be called from any thread. Failures are thrown as Error.
class Service {
 public:
  // The first three must outlive this, and this the transports.
  Service(Engine& engine, const Tokenizer& tokenizer, const ChatTemplate& chat_template,
          ServiceOptions options);
  ~Service();

  // `authorization` is "Bearer KEY", a bare key, or empty. Throws kUnauthenticated.
  void CheckKey(std::string_view authorization) const;
  // For adapters, files and jobs. Throws kPermissionDenied for a key that is only an API key.
  void CheckAdminKey(std::string_view authorization) const;

  // The served name that `model` stands for: itself, or the first if it is empty. Throws kNotFound.
  std::string ResolveModel(std::string_view model) const { return DescribeModel(model).name; }
  ListedModel DescribeModel(std::string_view model) const;
  std::vector<ListedModel> ListModels() const;  // The base model's names, then the adapters.

  AdapterRegistry& adapters();
  bool runtime_adapters() const;

  // Runs `task`, which must not throw, on the worker pool. Throws kOverloaded if too many wait.
  // Tasks with a large input have workers of their own, so that they hold up no ordinary one.
  void Post(std::function<void()> task, size_t input_bytes = 0);
  // The same, on yet other workers, for a generation whose adapter must first be read from disk.
  void PostReading(std::function<void()> task);

  // These three take time that grows with their input: call them in a posted task.
  std::unique_ptr<Generation> Generate(const GenerateRequest& request);
  std::vector<int32_t> Tokenize(const Prompt& prompt) const;
  std::string Detokenize(std::span<const int32_t> tokens) const;  // Control tokens included.

  // Logs and counts a request that was turned away. `route` is ours, never the client's text.
  void NoteRefusal(ErrorKind kind, std::string_view request_id, std::string_view route);

  const ModelInfo& model() const;
  // What a token stands for, which may be part of a character.
  std::string_view TokenBytes(int32_t token) const;

  // The probes never wait for the engine. Each gives a reason, or nothing when all is well.
  std::optional<std::string> WhyNotAlive() const;  // The engine has failed or is wedged.
  std::optional<std::string> WhyNotReady() const;  // The same, or it has been withdrawn.
  std::string MetricsText() const;                 // In Prometheus's text format.

  // Turns unready, so that load balancers send no more, but still serves what they do send.
  void Withdraw();
  bool withdrawn() const;
  // Withdraws, refuses new generations and waits for the open ones. Those left after `grace` are
  // ended with kUnavailable and given a second to tell their clients. Returns how many those were.
  int Drain(std::chrono::milliseconds grace);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
