#include "server/http/blocks/block_reply.h"

#include <utility>

namespace nibble::http {
namespace {

class BlockResponder final : public Responder {
 public:
  BlockResponder(std::unique_ptr<Generation> generation, std::unique_ptr<BlockWriter> writer,
                 bool stream)
      : generation_(std::move(generation)),
        writer_(std::move(writer)),
        stream_(stream),
        reply_{.id = generation_->id(), .model = generation_->model()} {}

  void Poll(Output& output, const Waker& wake) override {
    if (!std::exchange(started_, true)) {
      generation_->Watch(wake);
      if (stream_) {
        output.head = EventStreamHead();
        writer_->Begin(reply_, output.body);
      }
    }
    const Progress progress = generation_->Take();
    for (const Delta& delta : progress.deltas) Take(delta, output.body);
    output.done = progress.done;
    if (progress.done) Finish(progress.error, output);
  }

  std::string KeepAlive() override {
    std::string event;
    if (stream_) writer_->KeepAlive(reply_, event);
    return event;
  }

 private:
  void Take(const Delta& delta, std::string& out) {
    const Choice& choice = delta.choice;
    reply_.usage = delta.usage;
    Extend(Block::Kind::kReasoning, choice.reasoning, out);
    Extend(Block::Kind::kText, choice.text, out);
    for (const CallPiece& call : choice.calls) {
      if (!call.id.empty()) {
        Open({.kind = Block::Kind::kCall, .call_id = call.id, .tool_name = call.name}, out);
      }
      Extend(Block::Kind::kCall, call.arguments, out);
    }
    if (!choice.end) return;
    reply_.end = *choice.end;
    reply_.stop_string = choice.stop_string;
    Close(reply_.end == ChoiceEnd::kLength ? Block::State::kCutShort : Block::State::kWhole, out);
  }

  void Open(Block block, std::string& out) {
    Close(Block::State::kWhole, out);
    reply_.blocks.push_back(std::move(block));
    if (stream_) writer_->OpenBlock(reply_, out);
  }

  void Extend(Block::Kind kind, const std::string& piece, std::string& out) {
    if (piece.empty()) return;
    if (reply_.blocks.empty() || reply_.blocks.back().kind != kind) Open({.kind = kind}, out);
    reply_.blocks.back().text += piece;
    if (stream_) writer_->ExtendBlock(reply_, piece, out);
  }

  void Close(Block::State state, std::string& out) {
    if (reply_.blocks.empty()) return;
    reply_.blocks.back().state = state;
    if (stream_) writer_->CloseBlock(reply_, out);
  }

  void Finish(const std::optional<Error>& error, Output& output) {
    if (stream_) {
      error ? writer_->Fail(reply_, *error, output.body) : writer_->End(reply_, output.body);
      return;
    }
    Response response =
        error ? ErrorResponse(*error, writer_->dialect()) : JsonResponse(writer_->Whole(reply_));
    output.head = std::move(response.head);
    output.body = std::move(response.body);
  }

  const std::unique_ptr<Generation> generation_;
  const std::unique_ptr<BlockWriter> writer_;
  const bool stream_;
  BlockReply reply_;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<Responder> RespondInBlocks(std::unique_ptr<Generation> generation,
                                           std::unique_ptr<BlockWriter> writer, bool stream) {
  return std::make_unique<BlockResponder>(std::move(generation), std::move(writer), stream);
}

}  // namespace nibble::http
