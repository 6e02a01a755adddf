#include "server/grpc/generate_call.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "server/grpc/convert.h"

namespace nibble {
namespace {

// What both kinds of call share.
class GenerationCall : public GenerateRpc {
 public:
  using GenerateRpc::GenerateRpc;

 protected:
  void Label() {
    response_.set_id(generation_->id());
    response_.set_model(generation_->model());
  }

  std::unique_ptr<Generation> generation_;

 private:
  bool MustRead(const v1::GenerateRequest& message) const final {
    return service().adapters().MustRead(message.model());
  }

  void Work(const v1::GenerateRequest& message) final {
    GenerateRequest request = FromProto(message);
    request.request_id = request_id();
    generation_ = service().Generate(request);
    generation_->Watch([this] { Wake(); });
  }
};

class UnaryCall final : public GenerationCall {
 public:
  using GenerationCall::GenerationCall;

 private:
  void Advance() override {
    if (has_written()) return End(grpc::Status::OK);
    Progress progress = generation_->Take();
    for (Delta& delta : progress.deltas) reply_.Append(std::move(delta));
    if (progress.error) return End(ToStatus(*progress.error));
    if (!progress.done) return;
    Label();
    for (const Choice& choice : reply_.choices) {
      ToProto(choice, service(), *response_.add_choices());
    }
    ToProto(reply_.usage, *response_.mutable_usage());
    Write();
  }

  Reply reply_;
};

// Nothing more is taken while a write is open. A slow reader's tokens therefore wait in the
// generation, which bounds them.
class StreamCall final : public GenerationCall {
 public:
  using GenerationCall::GenerationCall;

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
    response_.Clear();
    Label();
    const size_t end = std::min(progress_.deltas.size(), num_sent_ + kMaxPiecesPerMessage);
    for (; num_sent_ < end; ++num_sent_) {
      ToProto(progress_.deltas[num_sent_].choice, service(), *response_.add_choices());
    }
    ToProto(progress_.deltas[end - 1].usage, *response_.mutable_usage());
    Write();
  }

  Progress progress_;
  size_t num_sent_ = 0;  // Of its deltas.
};

}  // namespace

std::unique_ptr<GenerateRpc> MakeUnaryCall(const CallSetting& setting) {
  return std::make_unique<UnaryCall>(setting);
}

std::unique_ptr<GenerateRpc> MakeStreamCall(const CallSetting& setting) {
  return std::make_unique<StreamCall>(setting);
}

}  // namespace nibble
