#include "server/grpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <functional>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "grpc/health/v1/health.pb.h"
#include "nibble/v1/inference.grpc.pb.h"
#include "server/grpc/convert.h"
#include "server/grpc/generate_call.h"
#include "server/grpc/key_check.h"
#include "server/grpc/request_id.h"
#include "server/grpc/task_loop.h"
#include "server/service/service.h"

namespace nibble {

class InferenceRpcs final : public v1::Inference::CallbackService {
 public:
  InferenceRpcs(nibble::Service& service, TaskLoop& loop, std::chrono::milliseconds write_timeout)
      : service_(service), loop_(loop), write_timeout_(write_timeout) {}

  grpc::ServerUnaryReactor* Generate(grpc::CallbackServerContext* context,
                                     const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    return StartUnaryCall({service_, loop_, *context, *request}, *response);
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request) override {
    return StartStreamCall({service_, loop_, *context, *request}, write_timeout_);
  }

  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return AnswerOnWorker(*context, [this, request, response] {
      service_.ResolveModel(request->model());
      const std::vector<int32_t> ids = service_.Tokenize(FromProto(*request));
      response->mutable_token_ids()->Assign(ids.begin(), ids.end());
    });
  }

  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return AnswerOnWorker(*context, [this, request, response] {
      service_.ResolveModel(request->model());
      const auto& ids = request->token_ids();
      response->set_text(service_.Detokenize({ids.data(), static_cast<size_t>(ids.size())}));
    });
  }

  grpc::ServerUnaryReactor* GetModelInfo(grpc::CallbackServerContext* context,
                                         const v1::GetModelInfoRequest*,
                                         v1::ModelInfo* response) override {
    return AnswerOnWorker(*context, [this, response] {
      ToProto(service_.model(), *response);
      for (const ListedModel& adapter : service_.adapters().List())
        response->add_adapters(adapter.name);
    });
  }

 private:
  grpc::ServerUnaryReactor* AnswerOnWorker(grpc::CallbackServerContext& context,
                                           const std::function<void()>& answer) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    AnswerRequestId(context);
    const grpc::Status status = StatusOf([&] {
      CheckCallKey(service_, context);
      service_.Post([&context, reactor, answer] {
        reactor->Finish(context.IsCancelled() ? grpc::Status::CANCELLED : StatusOf(answer));
      });
    });
    if (!status.ok()) reactor->Finish(status);
    return reactor;
  }

  nibble::Service& service_;
  TaskLoop& loop_;
  std::chrono::milliseconds write_timeout_;
};

namespace {

void ConfigureReflection(const Service& service, grpc::ServerBuilder& builder) {
  // Using one of the health messages links in their descriptions, for reflection to find.
  grpc::health::v1::HealthCheckRequest::descriptor();
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(GuardReflection(service));
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
  // An open reflection stream holds a thread; nothing else does.
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(32));
}

void SetTransportLimits(const GrpcOptions& options, grpc::ServerBuilder& builder) {
  // By default a second server could take the same port, and silently share its calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  // Pings find clients that vanished and keep proxies from dropping a call that waits in the queue.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

std::string ListeningAddress(const GrpcOptions& options) {
  const bool is_ipv6 = options.host.find(':') != std::string::npos;
  return (is_ipv6 ? "[" + options.host + "]" : options.host) + ":" + std::to_string(options.port);
}

}  // namespace

struct GrpcServer::State {
  State(Service& service, const GrpcOptions& options)
      : service(service), rpcs(service, loop, options.write_timeout) {}

  // gRPC's health service is told the status; it does not ask.
  void PublishHealth() {
    const bool now_ready = !service.WhyNotReady();
    if (std::exchange(ready, now_ready) != now_ready) {
      server->GetHealthCheckService()->SetServingStatus(now_ready);
    }
    loop.Post([this] { PublishHealth(); }, std::chrono::milliseconds(50));
  }

  Service& service;
  TaskLoop loop;
  InferenceRpcs rpcs;
  std::unique_ptr<grpc::Server> server;
  int port = 0;
  bool ready = true;
};

GrpcServer::GrpcServer(Service& service, const GrpcOptions& options)
    : state_(std::make_unique<State>(service, options)) {
  // A builder reads these two as it is constructed.
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  ConfigureReflection(service, builder);
  SetTransportLimits(options, builder);
  const std::string address = ListeningAddress(options);
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &state_->port);
  builder.RegisterService(&state_->rpcs);
  state_->server = builder.BuildAndStart();
  if (!state_->server) {
    throw Error(ErrorKind::kUnavailable, "cannot listen for gRPC on " + address +
                                             ": the port is taken, or the address is not this " +
                                             "machine's; choose another with --grpc-port");
  }
  state_->server->GetHealthCheckService()->SetServingStatus(v1::Inference::service_full_name(),
                                                            true);
  state_->PublishHealth();
}

GrpcServer::~GrpcServer() {
  // The last replies get a moment to leave. Cancelled calls need the loop in order to end, and the
  // loop needs the server for its health reports.
  state_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  state_->server->Wait();
  state_->loop.Stop();
}

int GrpcServer::port() const { return state_->port; }

}  // namespace nibble
