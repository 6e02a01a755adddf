#include "server/grpc/key_check.h"

#include <google/protobuf/message.h>

#include <string_view>
#include <utility>

#include "server/grpc/convert.h"

namespace nibble {
namespace {

// An interceptor cannot end a call with a status, so this one swaps each answer for the error that
// the reflection protocol provides. Those messages have no installed header: they are filled in by
// field name.
class ReflectionRefuser final : public grpc::experimental::Interceptor {
 public:
  explicit ReflectionRefuser(grpc::Status refusal) : refusal_(std::move(refusal)) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    using Hook = grpc::experimental::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_MESSAGE)) {
      answer_.reset(static_cast<const google::protobuf::Message*>(batch->GetSendMessage())->New());
      WriteRefusal(*answer_);
      batch->ModifySendMessage(answer_.get());
    }
    if (batch->QueryInterceptionHookPoint(Hook::PRE_SEND_STATUS)) batch->ModifySendStatus(refusal_);
    batch->Proceed();
  }

 private:
  void WriteRefusal(google::protobuf::Message& answer) const {
    google::protobuf::Message* error = answer.GetReflection()->MutableMessage(
        &answer, answer.GetDescriptor()->FindFieldByName("error_response"));
    const google::protobuf::Descriptor* fields = error->GetDescriptor();
    error->GetReflection()->SetInt32(error, fields->FindFieldByName("error_code"),
                                     refusal_.error_code());
    error->GetReflection()->SetString(error, fields->FindFieldByName("error_message"),
                                      refusal_.error_message());
  }

  grpc::Status refusal_;
  std::unique_ptr<google::protobuf::Message> answer_;
};

class ReflectionGuard final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(const Service& service) : service_(service) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override {
    if (!std::string_view(call->method()).starts_with("/grpc.reflection.")) return nullptr;
    grpc::Status status = StatusOf([&] { CheckCallKey(service_, *call->server_context()); });
    return status.ok() ? nullptr : new ReflectionRefuser(std::move(status));
  }

 private:
  const Service& service_;
};

}  // namespace

void CheckCallKey(const Service& service, const grpc::ServerContextBase& context) {
  const auto& metadata = context.client_metadata();
  auto entry = metadata.find("authorization");
  if (entry == metadata.end()) entry = metadata.find("x-api-key");
  service.CheckKey(entry == metadata.end()
                       ? std::string_view()
                       : std::string_view(entry->second.data(), entry->second.size()));
}

std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> GuardReflection(
    const Service& service) {
  return std::make_unique<ReflectionGuard>(service);
}

}  // namespace nibble
