// `nibble serve`: loads a model and answers over HTTP and gRPC until it is told to stop.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <memory>

#include "server/cli/adapter_flags.h"
#include "server/cli/address.h"
#include "server/cli/commands.h"
#include "server/cli/curl_example.h"
#include "server/cli/fetch_model.h"
#include "server/cli/lifetime.h"
#include "server/cli/serve_flags.h"
#include "server/cli/served_model.h"
#include "server/cli/stop_signal.h"
#include "server/cli/tuning_flags.h"
#include "server/cli/version.h"
#include "server/grpc/grpc_server.h"
#include "server/http/http_server.h"
#include "server/service/service.h"

namespace nibble {
namespace {

void CheckPorts(const ServeFlags& flags) {
  if (flags.http.port != 0 && flags.http.port == flags.grpc_port) {
    throw CLI::ValidationError(fmt::format("--port and --grpc-port are both {}", flags.grpc_port));
  }
  CheckCanListen(flags.http.host, flags.http.port, "--port");
  CheckCanListen(flags.http.host, flags.grpc_port, "--grpc-port");
}

void FitLimits(ServeFlags& flags, const Engine& engine) {
  size_t& limit = flags.http.max_connections;
  limit = flags.max_connections > 0 ? flags.max_connections
                                    : std::max<size_t>(limit, 2 * engine.max_requests());
  size_t& held_bytes = flags.http.max_held_body_bytes;
  held_bytes = std::max(held_bytes, 2 * flags.http.max_upload_bytes);
}

GrpcOptions GrpcOptionsOf(const ServeFlags& flags) {
  return {.host = flags.http.host,
          .port = flags.grpc_port,
          .tls = flags.http.tls,
          .max_calls = flags.http.max_connections};
}

void Serve(ServeFlags flags) {
  spdlog::set_level(flags.log_level);
  SetUpLog(flags.log_format, flags.log_requests);
  spdlog::info("{}", VersionLine());
  for (const std::string& note : flags.notes) spdlog::info("{}", note);
  std::signal(SIGPIPE, SIG_IGN);  // A client or a log reader that leaves is no reason to die.
  ExitOnStopSignal();
  CheckPorts(flags);
  const std::unique_ptr<tuning::Store> store = PrepareTuning(flags);
  const std::filesystem::path folder = FetchModel(flags.model, flags.revision, flags.log_format);
  PrepareAdapters(flags);

  const auto start = std::chrono::steady_clock::now();
  const ServedModel model = LoadServedModel(folder, flags);
  flags.service.end_tokens = model.end_tokens;
  flags.service.sampling = model.sampling;
  flags.service.lora_sites = model.lora_sites;
  Service service(*model.engine, model.tokenizer, model.chat_template, flags.service);
  LoadAdapterModules(flags.adapters, service.adapters());
  spdlog::info("tool calls: {}", service.model().tool_format);
  spdlog::info("keys: {} for the API, {} for admins", flags.service.api_keys.size(),
               flags.service.admin_keys.size());
  FitLimits(flags, *model.engine);
  DeferStopSignal();
  const std::unique_ptr<Tuner> tuner = StartTuner(store.get(), flags, folder, model, service);
  // gRPC first, so that it is listening by the time that /ready answers.
  const std::string& host = flags.http.host;
  const GrpcServer grpc(service, GrpcOptionsOf(flags));
  const HttpServer http(service, flags.http, tuner.get());
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const bool is_tls = flags.http.tls.has_value();
  spdlog::info("ready in {:.2f} s: HTTP on {}://{}, gRPC on {}", elapsed.count(),
               is_tls ? "https" : "http", HostAndPort(host, http.port()),
               HostAndPort(host, grpc.port()));
  spdlog::info("open the HTTP address in a browser to chat, or try it with:\n\n{}\n",
               CurlExample(host, http.port(), is_tls, flags.service, model.chat_template));

  ServeUntilStopped(service, *model.engine, tuner.get(),
                    {.delay = std::chrono::seconds(flags.shutdown_delay_seconds),
                     .grace = std::chrono::seconds(flags.shutdown_seconds)});
}

// The program's own last words are plain text, which a collector of JSON would drop.
void ServeAndLogFailure(const ServeFlags& flags) {
  try {
    Serve(flags);
  } catch (const CLI::ParseError&) {
    throw;  // A wrong setting is always told in text: most are found before the format is known.
  } catch (const std::exception& failure) {
    if (flags.log_format != LogFormat::kJson) throw;
    spdlog::critical("{}", failure.what());
    throw CLI::RuntimeError(EXIT_FAILURE);
  }
}

}  // namespace

void AddServeCommand(CLI::App& program) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& command = *program.add_subcommand("serve", "Serve a model over HTTP and gRPC");
  AddServeFlags(command, *flags);
  command.callback([&command, flags] {
    CompleteServeFlags(command, *flags);
    ServeAndLogFailure(*flags);
  });
}

}  // namespace nibble
