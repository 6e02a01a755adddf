#include "server/grpc/generate_call.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "server/grpc/convert.h"
#include "server/grpc/key_check.h"
#include "server/grpc/request_id.h"

namespace nibble {
namespace {

// What both kinds of call share. A worker starts the generation; all else runs on the loop.
template <typename Reactor>
class GenerateCall : public Reactor {
 public:
  explicit GenerateCall(const CallSetting& setting) : setting_(setting) {}

  void Start(std::shared_ptr<GenerateCall> self) {
    weak_self_ = self;
    self_ = std::move(self);
    AnswerRequestId(setting_.context);
    const grpc::Status status = StatusOf([&] {
      CheckCallKey(setting_.service, setting_.context);
      setting_.service.Post([this] { Submit(); });
    });
    if (!status.ok()) OnLoop([this, status] { End(status); });
  }

  void OnCancel() override {
    OnLoop([this] {
      cancelled_ = true;
      Step();
    });
  }

  void OnDone() override {
    OnLoop([this] {
      generation_.reset();
      self_.reset();
    });
  }

 protected:
  // Takes what the generation has made and passes it on, or ends the call.
  virtual void Advance() = 0;

  // Runs `task` on the loop, unless the call is gone by then.
  template <typename Task>
  void OnLoop(Task task, std::chrono::milliseconds delay = {}) {
    setting_.loop.Post(
        [weak = weak_self_, task = std::move(task)] {
          if (const auto alive = weak.lock()) task();
        },
        delay);
  }

  // Never ends a call that a worker or a write still refers to: each is followed by another step.
  void Step() {
    if (!submitted_ || writing_ || ended_) return;
    const grpc::Status status = cancelled_ ? grpc::Status::CANCELLED : StatusOf([&] { Advance(); });
    if (!status.ok()) End(status);
  }

  void End(const grpc::Status& status) {
    ended_ = true;
    this->Finish(status);
  }

  void Label(v1::GenerateResponse& response) const {
    response.set_id(generation_->id());
    response.set_model(generation_->model());
  }

  CallSetting setting_;
  std::unique_ptr<Generation> generation_;
  bool writing_ = false;
  bool cancelled_ = false;

 private:
  void Submit() {
    const auto submit = [&] {
      generation_ = setting_.service.Generate(FromProto(setting_.request));
    };
    const grpc::Status status =
        setting_.context.IsCancelled() ? grpc::Status::CANCELLED : StatusOf(submit);
    OnLoop([this, status] {
      if (!status.ok()) return End(status);
      submitted_ = true;
      generation_->Watch([this] { OnLoop([this] { Step(); }); });
      Step();
    });
  }

  std::shared_ptr<GenerateCall> self_;  // Until gRPC has done with the call.
  std::weak_ptr<GenerateCall> weak_self_;
  bool submitted_ = false;
  bool ended_ = false;
};

class UnaryCall final : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(const CallSetting& setting, v1::GenerateResponse& response)
      : GenerateCall(setting), response_(response) {}

 private:
  void Advance() override {
    Progress progress = generation_->Take();
    for (Delta& delta : progress.deltas) reply_.Append(std::move(delta));
    if (progress.error) return End(ToStatus(*progress.error));
    if (!progress.done) return;
    Label(response_);
    for (const Choice& choice : reply_.choices) {
      ToProto(choice, setting_.service, *response_.add_choices());
    }
    ToProto(reply_.usage, *response_.mutable_usage());
    End(grpc::Status::OK);
  }

  v1::GenerateResponse& response_;
  Reply reply_;
};

// Nothing more is taken while a write is open. A slow reader's tokens therefore wait in the
// generation, which bounds them.
class StreamCall final : public GenerateCall<grpc::ServerWriteReactor<v1::GenerateResponse>> {
 public:
  StreamCall(const CallSetting& setting, std::chrono::milliseconds write_timeout)
      : GenerateCall(setting), write_timeout_(write_timeout) {}

  void OnWriteDone(bool ok) override {
    OnLoop([this, ok] {
      writing_ = false;
      cancelled_ = cancelled_ || !ok;
      Step();
    });
  }

 private:
  // Keeps a message far below the 4 MB that clients accept, even with log-probabilities.
  static constexpr size_t kMaxPiecesPerMessage = 64;

  void Advance() override {
    if (num_sent_ == progress_.deltas.size() && !progress_.done) {
      progress_ = generation_->Take();
      num_sent_ = 0;
    }
    if (num_sent_ < progress_.deltas.size()) {
      WritePieces();
    } else if (progress_.done) {
      End(progress_.error ? ToStatus(*progress_.error) : grpc::Status::OK);
    }
  }

  void WritePieces() {
    message_.Clear();
    Label(message_);
    const size_t end = std::min(progress_.deltas.size(), num_sent_ + kMaxPiecesPerMessage);
    for (; num_sent_ < end; ++num_sent_) {
      ToProto(progress_.deltas[num_sent_].choice, setting_.service, *message_.add_choices());
    }
    ToProto(progress_.deltas[end - 1].usage, *message_.mutable_usage());
    if (num_writes_++ == 0) WatchForStall();
    writing_ = true;
    StartWrite(&message_);
  }

  void WatchForStall() {
    OnLoop(
        [this, num_writes_then = num_writes_] {
          if (writing_ && num_writes_ == num_writes_then) return setting_.context.TryCancel();
          WatchForStall();
        },
        write_timeout_);
  }

  std::chrono::milliseconds write_timeout_;
  Progress progress_;
  size_t num_sent_ = 0;  // Of its deltas.
  int64_t num_writes_ = 0;
  v1::GenerateResponse message_;
};

}  // namespace

grpc::ServerUnaryReactor* StartUnaryCall(const CallSetting& setting,
                                         v1::GenerateResponse& response) {
  const auto call = std::make_shared<UnaryCall>(setting, response);
  call->Start(call);
  return call.get();
}

grpc::ServerWriteReactor<v1::GenerateResponse>* StartStreamCall(
    const CallSetting& setting, std::chrono::milliseconds write_timeout) {
  const auto call = std::make_shared<StreamCall>(setting, write_timeout);
  call->Start(call);
  return call.get();
}

}  // namespace nibble
