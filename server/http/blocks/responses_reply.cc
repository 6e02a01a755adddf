#include "server/http/blocks/responses_reply.h"

#include <ctime>
#include <iterator>
#include <utility>

#include "server/http/json_text.h"

namespace nibble::http {
namespace {

// How one kind of item is spelt.
struct ItemForm {
  std::string_view type;
  std::string_view id_prefix;
  std::string_view events;  // Its text streams in "response.EVENTS.delta" and ".done".
  std::string_view key;     // Of its text.
};

constexpr ItemForm kReasoningItem = {"reasoning", "rs_", "reasoning_text", "text"};
constexpr ItemForm kMessageItem = {"message", "msg_", "output_text", "text"};
constexpr ItemForm kFunctionItem = {"function_call", "fc_", "function_call_arguments", "arguments"};
constexpr ItemForm kCustomItem = {"custom_tool_call", "ctc_", "custom_tool_call_input", "input"};

std::string_view StatusOf(Block::State state) {
  if (state == Block::State::kOpen) return "in_progress";
  return state == Block::State::kWhole ? "completed" : "incomplete";
}

std::string_view FinalStatus(const BlockReply& reply) {
  return reply.end == ChoiceEnd::kLength ? "incomplete" : "completed";
}

// The one part of a message or of reasoning.
void WritePart(const Block& block, JsonText& json) {
  json.Raw(block.kind == Block::Kind::kText
               ? R"({"type":"output_text","annotations":[],"logprobs":[])"
               : R"({"type":"reasoning_text")");
  json.Raw(R"(,"text":)").String(block.text).Raw("}");
}

void WriteResponsesUsage(const Usage& usage, JsonText& json) {
  json.Raw(R"({"input_tokens":)").Integer(usage.prompt_tokens);
  json.Raw(R"(,"input_tokens_details":{"cache_write_tokens":0,"cached_tokens":)")
      .Integer(usage.cached_tokens);
  json.Raw(R"(},"output_tokens":)").Integer(usage.completion_tokens);
  json.Raw(R"(,"output_tokens_details":{"reasoning_tokens":)").Integer(usage.reasoning_tokens);
  json.Raw(R"(},"total_tokens":)").Integer(usage.prompt_tokens + usage.completion_tokens).Raw("}");
}

class ResponsesWriter final : public BlockWriter {
 public:
  explicit ResponsesWriter(ResponsesStyle style) : style_(std::move(style)) {}

  Dialect dialect() const override { return Dialect::kOpenAi; }

  std::string Whole(const BlockReply& reply) const override {
    std::string body;
    JsonText json(body);
    WriteResponse(reply, FinalStatus(reply), nullptr, json);
    return body;
  }

  void Begin(const BlockReply& reply, std::string& out) override {
    ResponseEvent("created", reply, nullptr, out);
    ResponseEvent("in_progress", reply, nullptr, out);
  }

  // A comment would not do for a client whose idle timer counts events.
  void KeepAlive(const BlockReply& reply, std::string& out) override {
    ResponseEvent("in_progress", reply, nullptr, out);
  }

  void OpenBlock(const BlockReply& reply, std::string& out) override {
    ItemEvent("output_item.added", reply, out);
    PartEvent("content_part.added", reply, out);
  }

  // A custom tool's input is inside the arguments, and is sent once they are whole.
  void ExtendBlock(const BlockReply& reply, std::string_view piece, std::string& out) override {
    if (!IsCustom(reply.blocks.back())) TextEvent(".delta", reply, "delta", piece, out);
  }

  void CloseBlock(const BlockReply& reply, std::string& out) override {
    const Block& block = reply.blocks.back();
    const std::string text = TextOf(block);
    if (IsCustom(block)) TextEvent(".delta", reply, "delta", text, out);
    TextEvent(".done", reply, FormOf(block).key, text, out);
    PartEvent("content_part.done", reply, out);
    ItemEvent("output_item.done", reply, out);
  }

  void End(const BlockReply& reply, std::string& out) override {
    ResponseEvent(FinalStatus(reply), reply, nullptr, out);
  }

  void Fail(const BlockReply& reply, const Error& error, std::string& out) override {
    ResponseEvent("failed", reply, &error, out);
  }

 private:
  ClientTool ToolOf(const Block& block) const {
    const auto found = style_.tools.find(block.tool_name);
    return found == style_.tools.end() ? ClientTool{block.tool_name} : found->second;
  }

  bool IsCustom(const Block& block) const {
    return block.kind == Block::Kind::kCall && ToolOf(block).custom;
  }

  const ItemForm& FormOf(const Block& block) const {
    if (block.kind == Block::Kind::kCall) return IsCustom(block) ? kCustomItem : kFunctionItem;
    return block.kind == Block::Kind::kText ? kMessageItem : kReasoningItem;
  }

  std::string TextOf(const Block& block) const {
    return IsCustom(block) ? CustomInputOf(block.text) : block.text;
  }

  // `block` is one of the reply's.
  std::string IdOf(const Block& block, const BlockReply& reply) const {
    return std::string(FormOf(block).id_prefix) + reply.id +
           std::to_string(&block - reply.blocks.data());
  }

  void WriteItem(const Block& block, const BlockReply& reply, JsonText& json) const {
    const ItemForm& form = FormOf(block);
    json.Raw(R"({"type":)").String(form.type).Raw(R"(,"id":)").String(IdOf(block, reply));
    json.Raw(R"(,"status":)").String(StatusOf(block.state));
    if (block.kind == Block::Kind::kCall) {
      const ClientTool tool = ToolOf(block);
      json.Raw(R"(,"call_id":)")
          .String("call_" + block.call_id)
          .Raw(R"(,"name":)")
          .String(tool.name);
      if (!tool.name_space.empty()) json.Raw(R"(,"namespace":)").String(tool.name_space);
      json.Raw(",").String(form.key).Raw(":").String(TextOf(block)).Raw("}");
      return;
    }
    json.Raw(block.kind == Block::Kind::kText ? R"(,"role":"assistant")" : R"(,"summary":[])");
    json.Raw(R"(,"content":[)");
    if (!block.text.empty()) WritePart(block, json);
    json.Raw("]}");
  }

  void WriteResponse(const BlockReply& reply, std::string_view status, const Error* error,
                     JsonText& json) const {
    json.Raw(R"({"id":)").String("resp_" + reply.id).Raw(R"(,"object":"response","created_at":)");
    json.Integer(created_)
        .Raw(R"(,"model":)")
        .String(reply.model)
        .Raw(R"(,"status":)")
        .String(status);
    json.Raw(R"(,"output":)").Array(reply.blocks, [&](const Block& block) {
      WriteItem(block, reply, json);
    });
    json.Raw(R"(,"incomplete_details":)");
    json.Raw(status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null");
    json.Raw(R"(,"error":)");
    if (error != nullptr) {
      json.Raw(R"({"code":"server_error","message":)").String(error->what()).Raw("}");
    } else {
      json.Raw("null");
    }
    json.Raw(R"(,"usage":)");
    if (status != "in_progress") {
      WriteResponsesUsage(reply.usage, json);
    } else {
      json.Raw("null");
    }
    json.Raw(R"(,"store":false)").Raw(style_.settings).Raw("}");
  }

  // Up to the members that follow the sequence number.
  JsonText Event(std::string_view name, std::string& out) {
    JsonText json(out);
    json.Raw("event: response.").Raw(name).Raw("\ndata: {\"type\":\"response.").Raw(name);
    return json.Raw(R"(","sequence_number":)").Integer(num_events_++);
  }

  JsonText EventInItem(std::string_view name, const BlockReply& reply, std::string& out) {
    const Block& block = reply.blocks.back();
    JsonText json =
        Event(name, out).Raw(R"(,"output_index":)").Integer(std::ssize(reply.blocks) - 1);
    json.Raw(R"(,"item_id":)").String(IdOf(block, reply));
    return json.Raw(block.kind == Block::Kind::kCall ? "" : R"(,"content_index":0)");
  }

  void ResponseEvent(std::string_view name, const BlockReply& reply, const Error* error,
                     std::string& out) {
    JsonText json = Event(name, out).Raw(R"(,"response":)");
    WriteResponse(reply, name == "created" ? "in_progress" : name, error, json);
    json.Raw("}\n\n");
  }

  void ItemEvent(std::string_view name, const BlockReply& reply, std::string& out) {
    JsonText json =
        Event(name, out).Raw(R"(,"output_index":)").Integer(std::ssize(reply.blocks) - 1);
    WriteItem(reply.blocks.back(), reply, json.Raw(R"(,"item":)"));
    json.Raw("}\n\n");
  }

  void PartEvent(std::string_view name, const BlockReply& reply, std::string& out) {
    if (reply.blocks.back().kind == Block::Kind::kCall) return;
    JsonText json = EventInItem(name, reply, out).Raw(R"(,"part":)");
    WritePart(reply.blocks.back(), json);
    json.Raw("}\n\n");
  }

  void TextEvent(std::string_view suffix, const BlockReply& reply, std::string_view key,
                 std::string_view text, std::string& out) {
    const Block& block = reply.blocks.back();
    JsonText json = EventInItem(std::string(FormOf(block).events).append(suffix), reply, out);
    json.Raw(",").String(key).Raw(":").String(text);
    json.Raw(block.kind == Block::Kind::kText ? R"(,"logprobs":[])" : "").Raw("}\n\n");
  }

  const ResponsesStyle style_;
  const std::time_t created_ = std::time(nullptr);
  int64_t num_events_ = 0;
};

}  // namespace

std::unique_ptr<BlockWriter> MakeResponsesWriter(ResponsesStyle style) {
  return std::make_unique<ResponsesWriter>(std::move(style));
}

}  // namespace nibble::http
