#include "server/grpc/grpc_server.h"

#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "grpc/health/v1/health.pb.h"
#include "nibble/v1/inference.grpc.pb.h"
#include "server/grpc/acceptor.h"
#include "server/grpc/call.h"
#include "server/grpc/inference_rpcs.h"
#include "server/grpc/key_check.h"
#include "server/service/quota.h"
#include "server/service/service.h"

namespace nibble {
namespace {

void ConfigureReflection(const Service& service, grpc::ServerBuilder& builder) {
  // Using one of the health messages links in their descriptions, for reflection to find.
  grpc::health::v1::HealthCheckRequest::descriptor();
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(GuardReflection(service));
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
}

void SetTransportLimits(const GrpcOptions& options, grpc::ServerBuilder& builder) {
  // Memory is for requests that are still arriving. An open reflection stream holds a thread;
  // nothing else does.
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(options.max_held_request_bytes).SetMaxThreads(32));
  // Clients reconnect by themselves.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 600'000);
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  // Pings find clients that vanished and keep proxies from dropping a call that waits in the queue.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS,
                             static_cast<int>(options.ping_interval.count()));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const GrpcOptions& options) {
  if (!options.tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({options.tls->private_key, options.tls->certificate_chain});
  return grpc::SslServerCredentials(tls);
}

}  // namespace

struct GrpcServer::State {
  State(Service& service, const GrpcOptions& options)
      : site{service, options},
        acceptor(options.host, options.port, options.max_calls + kMaxSurplusConnections) {}

  void Adopt(int listener, int connection) const {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.listener_fd = listener;
    parameters.fd = connection;
    entrance->HandleNewConnection(&parameters);
  }

  // gRPC's health service is told the status; it does not ask.
  void PublishHealth() {
    const bool now_ready = !site.service.WhyNotReady();
    if (std::exchange(ready, now_ready) != now_ready) {
      server->GetHealthCheckService()->SetServingStatus(now_ready);
    }
    site.loop.Post([this] { PublishHealth(); }, std::chrono::milliseconds(50));
  }

  CallSite site;
  const std::unique_ptr<grpc::Service> rpcs = MakeInferenceRpcs(site);
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> entrance;
  std::unique_ptr<grpc::Server> server;
  Acceptor acceptor;
  bool ready = true;
};

GrpcServer::GrpcServer(Service& service, const GrpcOptions& options)
    : state_(std::make_unique<State>(service, options)) {
  // It would write a line of its own form for each client that fails a handshake.
  gpr_set_log_function([](gpr_log_func_args* entry) { spdlog::debug("gRPC: {}", entry->message); });
  // A builder reads these two as it is constructed.
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  ConfigureReflection(service, builder);
  SetTransportLimits(options, builder);
  state_->entrance = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      CredentialsOf(options));
  builder.RegisterService(state_->rpcs.get());
  state_->server = builder.BuildAndStart();
  if (!state_->server) throw Error(ErrorKind::kInternal, "gRPC could not start its server");
  state_->server->GetHealthCheckService()->SetServingStatus(v1::Inference::service_full_name(),
                                                            true);
  state_->PublishHealth();
  state_->acceptor.Start({
      .adopt = [this](int listener, int connection) { state_->Adopt(listener, connection); },
      .note_refusal = [&service] { service.NoteRefusal(ErrorKind::kOverloaded, "", ""); },
  });
}

GrpcServer::~GrpcServer() {
  state_->acceptor.Stop();
  // The last replies get a moment to leave. Cancelled calls need the loop in order to end, and the
  // loop needs the server for its health reports.
  state_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  state_->server->Wait();
  state_->site.loop.Stop();
}

int GrpcServer::port() const { return state_->acceptor.port(); }

}  // namespace nibble
