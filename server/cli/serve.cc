// `nibble serve`: loads a model and answers over HTTP and gRPC until it is told to stop.
#include <spdlog/spdlog.h>

#include <chrono>
#include <csignal>
#include <memory>

#include "server/cli/adapter_flags.h"
#include "server/cli/address.h"
#include "server/cli/commands.h"
#include "server/cli/curl_example.h"
#include "server/cli/fetch_model.h"
#include "server/cli/serve_flags.h"
#include "server/cli/served_model.h"
#include "server/cli/stop_signal.h"
#include "server/grpc/grpc_server.h"
#include "server/http/http_server.h"
#include "server/service/service.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kFailureCheckInterval{250};

void CheckPorts(const ServeFlags& flags) {
  if (flags.http.port != 0 && flags.http.port == flags.grpc_port) {
    throw CLI::ValidationError(fmt::format("--port and --grpc-port are both {}", flags.grpc_port));
  }
  CheckCanListen(flags.http.host, flags.http.port, "--port");
  CheckCanListen(flags.http.host, flags.grpc_port, "--grpc-port");
}

// Returns once a stop signal has come and the open requests have ended. Throws if the engine fails,
// so that a supervisor restarts the process.
void ServeUntilStopped(Service& service, const Engine& engine, std::chrono::seconds grace) {
  while (!engine.stats().failure) {
    if (WaitForStopSignal(kFailureCheckInterval)) {
      spdlog::info("stopping: open requests have {} s to finish; a second signal ends them now",
                   grace.count());
      break;
    }
  }
  const int num_cut = service.Drain(grace);
  if (const auto failure = engine.stats().failure) {
    throw Error(ErrorKind::kInternal, "the engine failed: " + *failure);
  }
  if (num_cut > 0) spdlog::warn("requests cut short: {}", num_cut);
}

void Serve(ServeFlags flags) {
  spdlog::set_level(flags.log_level);
  for (const std::string& note : flags.notes) spdlog::info("{}", note);
  std::signal(SIGPIPE, SIG_IGN);  // A client or a log reader that leaves is no reason to die.
  ExitOnStopSignal();
  CheckPorts(flags);
  const std::filesystem::path folder = FetchModel(flags.model, flags.revision);
  PrepareAdapters(flags);

  const auto start = std::chrono::steady_clock::now();
  const ServedModel model = LoadServedModel(folder, flags);
  flags.service.end_tokens = model.end_tokens;
  flags.service.sampling = model.sampling;
  flags.service.lora_sites = model.lora_sites;
  Service service(*model.engine, model.tokenizer, model.chat_template, flags.service);
  LoadAdapterModules(flags.adapters, service.adapters());
  spdlog::info("tool calls: {}", service.model().tool_format);
  DeferStopSignal();
  // gRPC first, so that it is listening by the time that /ready answers.
  const std::string& host = flags.http.host;
  const GrpcServer grpc(service, {.host = host, .port = flags.grpc_port});
  const HttpServer http(service, flags.http);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  spdlog::info("ready in {:.2f} s: HTTP on http://{}, gRPC on {}", elapsed.count(),
               HostAndPort(host, http.port()), HostAndPort(host, grpc.port()));
  spdlog::info("open the HTTP address in a browser to chat, or try it with:\n\n  {}\n",
               CurlExample(host, http.port(), flags.service, model.chat_template));

  ServeUntilStopped(service, *model.engine, std::chrono::seconds(flags.shutdown_seconds));
}

}  // namespace

void AddServeCommand(CLI::App& program) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& command = *program.add_subcommand("serve", "Serve a model over HTTP and gRPC");
  AddServeFlags(command, *flags);
  command.callback([&command, flags] {
    CompleteServeFlags(command, *flags);
    Serve(*flags);
  });
}

}  // namespace nibble
