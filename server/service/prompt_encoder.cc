#include "server/service/prompt_encoder.h"

#include <algorithm>
#include <string>

#include "engine/base/error.h"
#include "server/service/callable_tools.h"
#include "server/service/reply_grammar.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

// Clients recognise an overflow by the words that its message begins with.
[[noreturn]] void RefuseOverflow(size_t num_tokens, size_t limit, const char* note,
                                 const char* field) {
  throw Error(ErrorKind::kContextOverflow,
              "prompt is too long: " + std::to_string(num_tokens) + " tokens > " +
                  std::to_string(limit) + " maximum" + note,
              field);
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                             int vocab_size, int max_model_len)
    : tokenizer_(tokenizer),
      renderer_(chat_template),
      compiler_(tokenizer, vocab_size),
      vocab_size_(vocab_size),
      max_model_len_(max_model_len) {}

std::vector<int32_t> PromptEncoder::Tokenize(const Prompt& prompt) const {
  if (const auto* written = std::get_if<TextPrompt>(&prompt)) {
    return tokenizer_.Encode(written->text, written->add_special_tokens);
  }
  if (const auto* conversation = std::get_if<Conversation>(&prompt)) {
    const RenderedChat chat = renderer_.Render(*conversation).rendered;
    return tokenizer_.EncodeChat(chat.text, chat.data_ranges);
  }
  const auto& tokens = std::get<TokenPrompt>(prompt);
  ValidateTokens(tokens, vocab_size_, "prompt");
  return tokens;
}

EncodedPrompt PromptEncoder::Encode(const Prompt& prompt, const GenerateRequest& request) const {
  if (const auto* conversation = std::get_if<Conversation>(&prompt)) {
    return EncodeChat(*conversation, request.format);
  }
  const auto* written = std::get_if<TextPrompt>(&prompt);
  if (written != nullptr) RefuseIfFarTooLong(written->text, "prompt");
  EncodedPrompt encoded{.tokens = Tokenize(prompt)};
  RequireFit(encoded.tokens, "prompt");
  if (written != nullptr && request.echo) encoded.text = written->text;
  encoded.shape.text_is_bound = request.format.kind != OutputFormat::Kind::kText;
  encoded.grammar = CompileReplyGrammar(compiler_, encoded.shape, {}, request.format);
  return encoded;
}

std::string PromptEncoder::DescribeToolFormat() const {
  const Dialect& dialect = renderer_.dialect(/*has_tools=*/true);
  std::string text(dialect.calls.name);
  if (dialect.tools == Dialect::Tools::kNowhere) text += " prompt, as the template ignores tools";
  if (dialect.calls_are_guessed) text += ", though the template shows another that is not known";
  return text;
}

EncodedPrompt PromptEncoder::EncodeChat(const Conversation& conversation,
                                        const OutputFormat& format) const {
  std::vector<CallableTool> tools = CallableTools(conversation);
  const auto [chat, thinking] = renderer_.Render(conversation);
  RefuseIfFarTooLong(chat.text, "messages");
  // A new text loses the space that its first token may have, but a format has counted that space.
  const bool is_bound = format.kind != OutputFormat::Kind::kText;
  EncodedPrompt encoded{.tokens = tokenizer_.EncodeChat(chat.text, chat.data_ranges),
                        .starts_new_text = !conversation.continue_final_message && !is_bound};
  RequireFit(encoded.tokens, "messages");

  const Dialect& dialect = renderer_.dialect(!tools.empty());
  ReplyShape& shape = encoded.shape;
  shape = {.thinking = thinking,
           .format = dialect.calls,
           .must_call = conversation.tool_choice.mode == ToolChoice::Mode::kRequired,
           .parallel_calls = conversation.tool_choice.parallel,
           .text_is_bound = is_bound};
  // Any model's <think> is parted from free text, but one that does not reason is not offered that
  // way around a constraint.
  if (thinking == Thinking::kOptional && !dialect.thinks &&
      (shape.must_call || shape.text_is_bound)) {
    shape.thinking = Thinking::kNever;
  }
  // In the middle of a message, a brace does not start a call.
  if (conversation.continue_final_message && !shape.must_call &&
      shape.format.grouping == CallFormat::Grouping::kSemicolons) {
    tools.clear();
  }
  for (const CallableTool& tool : tools) shape.tool_names.insert(tool.name);
  encoded.grammar = CompileReplyGrammar(compiler_, shape, tools, format);
  return encoded;
}

// Counts a long text slice by slice, and gives up once it is past twice the context: a margin that
// the few tokens which each cut adds cannot use up. So the work is bounded by the context.
void PromptEncoder::RefuseIfFarTooLong(std::string_view text, const char* field) const {
  constexpr size_t kSliceBytes = 64 << 10;
  constexpr size_t kMostBytesPerToken = 8;  // Of ordinary text, which is thus tokenized only once.
  if (text.size() <= std::max(4 * kSliceBytes, kMostBytesPerToken * max_model_len_)) return;
  size_t num_tokens = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = std::min(begin + kSliceBytes, text.size());
    while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
    num_tokens += tokenizer_.Encode(text.substr(begin, end - begin), false).size();
    if (num_tokens <= 2 * max_model_len_) continue;
    RefuseOverflow(num_tokens * text.size() / end, max_model_len_,
                   " (the count is estimated from the prompt's start)", field);
  }
}

void PromptEncoder::RequireFit(std::span<const int32_t> tokens, const char* field) const {
  if (tokens.empty()) RefuseField(field, "must hold at least one token");
  if (tokens.size() > max_model_len_) RefuseOverflow(tokens.size(), max_model_len_, "", field);
}

}  // namespace nibble
