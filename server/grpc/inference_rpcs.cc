#include "server/grpc/inference_rpcs.h"

#include <vector>

#include "nibble/v1/inference.grpc.pb.h"
#include "server/grpc/convert.h"
#include "server/grpc/generate_call.h"

namespace nibble {
namespace {

// A call that a worker answers at one go.
template <typename Request, typename Response>
class PlainCall final : public RpcCall<Request, Response> {
 public:
  using Answer = void (*)(Service& service, const Request& request, Response& response);

  PlainCall(const CallSetting& setting, Answer answer)
      : RpcCall<Request, Response>(setting), answer_(answer) {}

 private:
  void Work(const Request& request) override { answer_(this->service(), request, this->response_); }
  void Advance() override { this->has_written() ? this->End(grpc::Status::OK) : this->Write(); }

  const Answer answer_;
};

void AnswerTokenizeRpc(Service& service, const v1::TokenizeRequest& request,
                       v1::TokenizeResponse& response) {
  service.ResolveModel(request.model());
  const std::vector<int32_t> ids = service.Tokenize(FromProto(request));
  response.mutable_token_ids()->Assign(ids.begin(), ids.end());
}

void AnswerDetokenizeRpc(Service& service, const v1::DetokenizeRequest& request,
                         v1::DetokenizeResponse& response) {
  service.ResolveModel(request.model());
  const auto& ids = request.token_ids();
  response.set_text(service.Detokenize({ids.data(), static_cast<size_t>(ids.size())}));
}

void AnswerModelInfoRpc(Service& service, const v1::GetModelInfoRequest& /*request*/,
                        v1::ModelInfo& response) {
  ToProto(service.model(), response);
  for (const ListedModel& adapter : service.adapters().List()) response.add_adapters(adapter.name);
}

// Registers its methods as the generated service does, but each as a stream in both directions.
class InferenceRpcs final : public grpc::Service {
 public:
  explicit InferenceRpcs(CallSite& site) : site_(site) {
    Add<v1::GenerateRequest, v1::GenerateResponse>("/nibble.v1.Inference/Generate", MakeUnaryCall);
    Add<v1::GenerateRequest, v1::GenerateResponse>("/nibble.v1.Inference/GenerateStream",
                                                   MakeStreamCall);
    AddPlain("/nibble.v1.Inference/Tokenize", AnswerTokenizeRpc);
    AddPlain("/nibble.v1.Inference/Detokenize", AnswerDetokenizeRpc);
    AddPlain("/nibble.v1.Inference/GetModelInfo", AnswerModelInfoRpc);
  }

 private:
  template <typename Request, typename Response, typename Make>
  void Add(const char* path, Make make) {
    namespace internal = grpc::internal;
    const auto start = [this, path, make](grpc::CallbackServerContext* context) {
      return RpcCall<Request, Response>::Start(make(CallSetting{site_, path, *context}));
    };
    AddMethod(new internal::RpcServiceMethod(path, internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodCallback(num_methods_++, new internal::CallbackBidiHandler<Request, Response>(start));
  }

  template <typename Request, typename Response>
  void AddPlain(const char* path, void (*answer)(nibble::Service&, const Request&, Response&)) {
    Add<Request, Response>(path, [answer](const CallSetting& setting) {
      return std::make_unique<PlainCall<Request, Response>>(setting, answer);
    });
  }

  CallSite& site_;
  int num_methods_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceRpcs(CallSite& site) {
  return std::make_unique<InferenceRpcs>(site);
}

}  // namespace nibble
