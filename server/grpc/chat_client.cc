#include "server/grpc/chat_client.h"

#include <grpcpp/grpcpp.h>

#include <chrono>

#include "nibble/v1/inference.grpc.pb.h"
#include "server/grpc/client_channel.h"

namespace nibble {
namespace {

constexpr std::chrono::seconds kChatConnectTime{10};
constexpr std::chrono::milliseconds kChatStopCheckInterval{50};

v1::GenerateRequest MakeChatRequest(const std::vector<ChatMessage>& messages,
                                    const ChatSettings& settings) {
  v1::GenerateRequest request;
  request.set_model(settings.model);
  if (settings.max_tokens) request.set_max_tokens(*settings.max_tokens);
  if (settings.temperature) request.set_temperature(*settings.temperature);
  if (settings.seed) request.set_seed(*settings.seed);
  for (const ChatMessage& message : messages) {
    v1::Message& added = *request.mutable_chat()->add_messages();
    added.set_role(message.role);
    added.set_content(message.content.value_or(""));
  }
  return request;
}

Delta DeltaOfPiece(const v1::Choice& piece, const v1::Usage& usage) {
  Delta delta{{.reasoning = piece.reasoning_content(), .text = piece.text()},
              {usage.prompt_tokens(), usage.cached_tokens(), usage.completion_tokens()}};
  if (piece.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    delta.choice.end =
        piece.finish_reason() == v1::FINISH_REASON_LENGTH ? ChoiceEnd::kLength : ChoiceEnd::kStop;
  }
  return delta;
}

}  // namespace

struct ChatClient::Connection {
  void Authorize(grpc::ClientContext& context) const {
    if (!api_key.empty()) context.AddMetadata("authorization", "Bearer " + api_key);
  }

  void Check(const grpc::Status& status) const {
    if (status.ok()) return;
    const grpc::StatusCode code = status.error_code();
    if (code == grpc::UNAVAILABLE || code == grpc::DEADLINE_EXCEEDED) {
      throw Error(ErrorKind::kUnavailable,
                  "no answer over gRPC from " + address + ": " + status.error_message());
    }
    throw Error(ErrorKind::kInvalidArgument, status.error_message());
  }

  std::string address;
  std::string api_key;
  std::unique_ptr<v1::Inference::Stub> stub;
};

ChatClient::ChatClient(const std::string& address, const ClientAccess& access)
    : connection_(std::make_unique<Connection>(Connection{
          address, access.api_key, v1::Inference::NewStub(OpenChannel(address, access))})) {}

ChatClient::~ChatClient() = default;

std::string ChatClient::FindModel() {
  grpc::ClientContext context;
  connection_->Authorize(context);
  context.set_deadline(std::chrono::system_clock::now() + kChatConnectTime);
  v1::ModelInfo info;
  connection_->Check(connection_->stub->GetModelInfo(&context, {}, &info));
  return info.names().empty() ? "" : info.names(0);
}

void ChatClient::Stream(const std::vector<ChatMessage>& messages, const ChatSettings& settings,
                        const std::function<void(const Delta&)>& take,
                        const std::function<bool()>& stop) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  connection_->Authorize(context);
  // One operation is in the queue at a time. Gives whether it succeeded.
  const auto await = [&] {
    while (true) {
      if (stop()) context.TryCancel();
      void* tag = nullptr;
      bool ok = false;
      const auto deadline = std::chrono::system_clock::now() + kChatStopCheckInterval;
      if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::TIMEOUT) return ok;
    }
  };

  const auto reader = connection_->stub->AsyncGenerateStream(
      &context, MakeChatRequest(messages, settings), &queue, this);
  v1::GenerateResponse response;
  for (bool open = await(); open;) {
    reader->Read(&response, this);
    open = await();
    if (!open) break;
    for (const v1::Choice& piece : response.choices()) take(DeltaOfPiece(piece, response.usage()));
  }
  grpc::Status status;
  reader->Finish(&status, this);
  await();
  if (!stop()) connection_->Check(status);
}

}  // namespace nibble
