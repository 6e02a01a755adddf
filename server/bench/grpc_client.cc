#include <grpcpp/grpcpp.h>

#include <unordered_map>

#include "engine/base/error.h"
#include "nibble/v1/inference.grpc.pb.h"
#include "server/bench/client.h"
#include "server/grpc/client_channel.h"

namespace nibble::bench {
namespace {

std::chrono::system_clock::time_point SecondsFromNow(double seconds) {
  using Clock = std::chrono::system_clock;
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

std::string DescribeStatus(const grpc::Status& status) {
  if (status.ok()) return "";
  return "gRPC status " + std::to_string(status.error_code()) + ": " + status.error_message();
}

v1::GenerateRequest MakeGrpcRequest(const Prompt& prompt, const RequestOptions& options) {
  v1::GenerateRequest request;
  request.set_model(options.model);
  request.set_max_tokens(prompt.max_tokens);
  request.set_temperature(options.temperature);
  request.set_top_p(options.top_p);
  request.set_ignore_eos(options.ignore_eos);
  if (const auto* text = std::get_if<std::string>(&prompt.input)) {
    request.set_text(*text);
  } else if (const auto* ids = std::get_if<TokenIds>(&prompt.input)) {
    request.mutable_tokens()->mutable_ids()->Add(ids->begin(), ids->end());
  } else {
    for (const ChatMessage& message : std::get<Messages>(prompt.input)) {
      v1::Message& added = *request.mutable_chat()->add_messages();
      added.set_role(message.role);
      added.set_content(message.content);
    }
  }
  return request;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(const std::string& address, const ClientAccess& access)
      : address_(address),
        api_key_(access.api_key),
        stub_(v1::Inference::NewStub(OpenChannel(address, access))) {}

  ~GrpcClient() override { CancelAll(); }

  std::string FindModel() override {
    grpc::ClientContext context;
    Authorize(context);
    context.set_deadline(SecondsFromNow(kConnectSeconds));
    v1::ModelInfo info;
    const grpc::Status status = stub_->GetModelInfo(&context, {}, &info);
    if (status.ok() && !info.names().empty()) return info.names(0);
    throw Error(ErrorKind::kUnavailable,
                "cannot find the model of " + address_ + ": " + DescribeStatus(status));
  }

  void Send(const Prompt& prompt, const RequestOptions& options, Trace& trace) override {
    const v1::GenerateRequest request = MakeGrpcRequest(prompt, options);
    auto owner = std::make_unique<Call>();
    Call& call = *owner;
    calls_.emplace(&call, std::move(owner));
    call.trace = &trace;
    Authorize(call.context);
    trace.sent = Now();
    call.reader = stub_->AsyncGenerateStream(&call.context, request, &queue_, &call);
  }

  void Poll(double deadline) override {
    void* tag = nullptr;
    bool ok = false;
    const auto event = queue_.AsyncNext(&tag, &ok, SecondsFromNow(deadline - Now()));
    if (event == grpc::CompletionQueue::GOT_EVENT) Advance(*static_cast<Call*>(tag), ok);
  }

  int NumOpen() const override { return static_cast<int>(calls_.size()); }

  void CancelAll() override {
    for (const auto& [call, owner] : calls_) {
      call->trace = nullptr;
      call->context.TryCancel();
    }
    while (!calls_.empty()) Poll(Now() + 1);
  }

 private:
  // A call has one operation in the queue at any time, with the call as its tag.
  struct Call {
    enum class Waiting { kStart, kRead, kFinish };

    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
    v1::GenerateResponse response;
    grpc::Status status;
    Waiting waiting = Waiting::kStart;
    Trace* trace = nullptr;  // Null once cancelled.
  };

  void Authorize(grpc::ClientContext& context) const {
    if (!api_key_.empty()) context.AddMetadata("authorization", "Bearer " + api_key_);
  }

  void Advance(Call& call, bool ok) {
    if (call.waiting == Call::Waiting::kFinish) {
      if (call.trace) call.trace->End(Now(), DescribeStatus(call.status));
      calls_.erase(&call);
      return;
    }
    if (!ok) {
      call.waiting = Call::Waiting::kFinish;
      call.reader->Finish(&call.status, &call);
      return;
    }
    if (call.waiting == Call::Waiting::kRead && call.trace) {
      const v1::Usage& usage = call.response.usage();
      call.trace->Record(
          Now(), /*has_text=*/false,
          TokenUsage{usage.prompt_tokens(), usage.cached_tokens(), usage.completion_tokens()});
    }
    call.waiting = Call::Waiting::kRead;
    call.reader->Read(&call.response, &call);
  }

  const std::string address_;
  const std::string api_key_;
  std::unique_ptr<v1::Inference::Stub> stub_;
  grpc::CompletionQueue queue_;
  std::unordered_map<Call*, std::unique_ptr<Call>> calls_;
};

}  // namespace

std::unique_ptr<Client> MakeGrpcClient(const std::string& address, const ClientAccess& access) {
  return std::make_unique<GrpcClient>(address, access);
}

}  // namespace nibble::bench
