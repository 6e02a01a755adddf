#include "server/http/blocks/messages_reply.h"

#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/http/json_text.h"

namespace nibble::http {
namespace {

constexpr std::string_view kEndOfEvent = "}\n\n";

// Up to the members that follow "type". The SDKs drop an event that has no `event:` line.
JsonText MessagesEvent(std::string_view type, std::string& out) {
  return JsonText(out).Raw("event: ").Raw(type).Raw("\ndata: {\"type\":").String(type);
}

JsonText BlockEvent(std::string_view type, const BlockReply& reply, std::string& out) {
  return MessagesEvent(type, out).Raw(R"(,"index":)").Integer(std::ssize(reply.blocks) - 1);
}

void WriteContentBlock(const Block& block, std::string_view signature, JsonText& json) {
  switch (block.kind) {
    case Block::Kind::kReasoning:
      json.Raw(R"({"type":"thinking","thinking":)").String(block.text);
      json.Raw(R"(,"signature":)").String(signature);
      break;
    case Block::Kind::kText:
      json.Raw(R"({"type":"text","text":)").String(block.text);
      break;
    case Block::Kind::kCall:
      json.Raw(R"({"type":"tool_use","id":)").String("toolu_" + block.call_id);
      json.Raw(R"(,"name":)").String(block.tool_name);
      // The input is an object, which arguments that are unfinished do not spell.
      json.Raw(R"(,"input":)").Raw(nlohmann::ordered_json::accept(block.text) ? block.text : "{}");
      break;
  }
  json.Raw("}");
}

void WriteMessagesUsage(const Usage& usage, JsonText& json) {
  json.Raw(R"(,"usage":{"input_tokens":)").Integer(usage.prompt_tokens - usage.cached_tokens);
  json.Raw(R"(,"cache_creation_input_tokens":0,"cache_read_input_tokens":)")
      .Integer(usage.cached_tokens);
  json.Raw(R"(,"output_tokens":)").Integer(usage.completion_tokens);
  json.Raw(R"(,"output_tokens_details":{"thinking_tokens":)")
      .Integer(usage.reasoning_tokens)
      .Raw("}}");
}

// Up to the value of "content".
void BeginMessage(const BlockReply& reply, JsonText& json) {
  json.Raw(R"({"id":)").String("msg_" + reply.id).Raw(R"(,"type":"message","role":"assistant")");
  json.Raw(R"(,"model":)").String(reply.model);
  WriteMessagesUsage(reply.usage, json);
  json.Raw(R"(,"content":)");
}

// Clients keep a thinking block only if it has a signature. Ours is the reply's id, and is not
// checked.
class MessagesWriter final : public BlockWriter {
 public:
  explicit MessagesWriter(int max_tokens) : max_tokens_(max_tokens) {}

  Dialect dialect() const override { return Dialect::kAnthropic; }

  std::string Whole(const BlockReply& reply) const override {
    std::string body;
    JsonText json(body);
    BeginMessage(reply, json);
    json.Array(reply.blocks, [&](const Block& block) { WriteContentBlock(block, reply.id, json); });
    WriteStop(reply, json.Raw(","));
    json.Raw("}");
    return body;
  }

  // `message_start` says how much of the prompt was cached, so it waits for the first token.
  void Begin(const BlockReply&, std::string&) override {}

  void KeepAlive(const BlockReply&, std::string& out) override {
    MessagesEvent("ping", out).Raw(kEndOfEvent);
  }

  void OpenBlock(const BlockReply& reply, std::string& out) override {
    StartOnce(reply, out);
    JsonText json = BlockEvent("content_block_start", reply, out).Raw(R"(,"content_block":)");
    WriteContentBlock(reply.blocks.back(), "", json);
    json.Raw(kEndOfEvent);
  }

  void ExtendBlock(const BlockReply& reply, std::string_view piece, std::string& out) override {
    switch (reply.blocks.back().kind) {
      case Block::Kind::kReasoning:
        return WriteDelta(reply, "thinking_delta", "thinking", piece, out);
      case Block::Kind::kText:
        return WriteDelta(reply, "text_delta", "text", piece, out);
      case Block::Kind::kCall:
        return WriteDelta(reply, "input_json_delta", "partial_json", piece, out);
    }
  }

  void CloseBlock(const BlockReply& reply, std::string& out) override {
    if (reply.blocks.back().kind == Block::Kind::kReasoning) {
      WriteDelta(reply, "signature_delta", "signature", reply.id, out);
    }
    BlockEvent("content_block_stop", reply, out).Raw(kEndOfEvent);
  }

  void End(const BlockReply& reply, std::string& out) override {
    StartOnce(reply, out);
    JsonText json = MessagesEvent("message_delta", out).Raw(R"(,"delta":{)");
    WriteStop(reply, json);
    WriteMessagesUsage(reply.usage, json.Raw("}"));
    json.Raw(kEndOfEvent);
    MessagesEvent("message_stop", out).Raw(kEndOfEvent);
  }

  void Fail(const BlockReply&, const Error& error, std::string& out) override {
    out.append("event: error\ndata: ").append(ErrorResponse(error, dialect()).body).append("\n\n");
  }

 private:
  static void WriteDelta(const BlockReply& reply, std::string_view type, std::string_view key,
                         std::string_view text, std::string& out) {
    JsonText json = BlockEvent("content_block_delta", reply, out);
    json.Raw(R"(,"delta":{"type":)").String(type).Raw(",").String(key).Raw(":").String(text);
    json.Raw("}").Raw(kEndOfEvent);
  }

  void StartOnce(const BlockReply& reply, std::string& out) {
    if (std::exchange(started_, true)) return;
    JsonText json = MessagesEvent("message_start", out).Raw(R"(,"message":)");
    BeginMessage(reply, json);
    json.Raw(R"([],"stop_reason":null,"stop_sequence":null})").Raw(kEndOfEvent);
  }

  std::string_view StopReason(const BlockReply& reply) const {
    if (reply.end == ChoiceEnd::kToolCalls) return "tool_use";
    if (reply.end == ChoiceEnd::kStop) {
      return reply.stop_string.empty() ? "end_turn" : "stop_sequence";
    }
    return reply.usage.completion_tokens < max_tokens_ ? "model_context_window_exceeded"
                                                       : "max_tokens";
  }

  void WriteStop(const BlockReply& reply, JsonText& json) const {
    const std::string_view reason = StopReason(reply);
    json.Raw(R"("stop_reason":)").String(reason).Raw(R"(,"stop_sequence":)");
    reason == "stop_sequence" ? json.String(reply.stop_string) : json.Raw("null");
  }

  const int max_tokens_;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<BlockWriter> MakeMessagesWriter(int max_tokens) {
  return std::make_unique<MessagesWriter>(max_tokens);
}

}  // namespace nibble::http
