#include "server/grpc/convert.h"

#include <string>
#include <string_view>

#include "engine/base/error.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

ToolChoice ToolChoiceFromProto(const v1::ToolChoice& message) {
  ToolChoice choice{.names = {message.names().begin(), message.names().end()},
                    .parallel = !message.has_parallel() || message.parallel()};
  if (message.mode() == v1::ToolChoice::MODE_NONE) {
    choice.mode = ToolChoice::Mode::kNone;
  } else if (message.mode() == v1::ToolChoice::MODE_REQUIRED) {
    choice.mode = ToolChoice::Mode::kRequired;
  } else if (message.mode() != v1::ToolChoice::MODE_AUTO) {
    RefuseField("tool_choice.mode", "is not a mode that this server knows");
  }
  return choice;
}

OutputFormat FormatFromProto(const v1::OutputFormat& message) {
  using Kind = OutputFormat::Kind;
  if (message.has_json_schema()) {
    return {
        .kind = Kind::kJsonSchema, .source = message.json_schema(), .field = "format.json_schema"};
  }
  if (message.has_regex()) {
    return {.kind = Kind::kRegex, .source = message.regex(), .field = "format.regex"};
  }
  if (message.has_choice()) {
    const auto& texts = message.choice().texts();
    return {
        .kind = Kind::kChoice, .choices = {texts.begin(), texts.end()}, .field = "format.choice"};
  }
  return {.kind = message.json_object() ? Kind::kJsonObject : Kind::kText};
}

Conversation ConversationFromProto(const v1::Chat& chat) {
  Conversation conversation{.tools = chat.tools_json(),
                            .tool_choice = ToolChoiceFromProto(chat.tool_choice()),
                            .chat_template_kwargs = chat.chat_template_kwargs_json(),
                            .continue_final_message = chat.continue_final_message()};
  if (chat.has_thinking()) conversation.thinking = chat.thinking();
  if (chat.has_add_generation_prompt()) {
    conversation.add_generation_prompt = chat.add_generation_prompt();
  }
  for (const v1::Message& message : chat.messages()) {
    conversation.messages.push_back({.role = message.role(),
                                     .name = message.name(),
                                     .reasoning_content = message.reasoning_content(),
                                     .tool_call_id = message.tool_call_id()});
    if (message.has_content()) conversation.messages.back().content = message.content();
    for (const v1::ToolCall& call : message.tool_calls()) {
      conversation.messages.back().tool_calls.push_back(
          {call.id(), call.name(), call.arguments_json()});
    }
  }
  return conversation;
}

template <typename PromptMessage, typename RequestMessage>
Prompt TextOrChatFromProto(const PromptMessage& message, const RequestMessage& request,
                           const std::string& prompt_fields) {
  if (message.has_chat()) return ConversationFromProto(message.chat());
  if (!message.has_text()) {
    throw Error(ErrorKind::kInvalidArgument, "the request has no prompt: set " + prompt_fields);
  }
  TextPrompt prompt{message.text()};
  if (request.has_add_special_tokens()) prompt.add_special_tokens = request.add_special_tokens();
  return prompt;
}

template <typename PromptMessage>
Prompt PromptFromProto(const PromptMessage& message, const v1::GenerateRequest& request) {
  if (!message.has_tokens()) {
    return TextOrChatFromProto(message, request, "`text`, `tokens` or `chat`");
  }
  return TokenPrompt(message.tokens().ids().begin(), message.tokens().ids().end());
}

v1::FinishReason FinishReasonToProto(ChoiceEnd end) {
  if (end == ChoiceEnd::kToolCalls) return v1::FINISH_REASON_TOOL_CALLS;
  return end == ChoiceEnd::kStop ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH;
}

grpc::StatusCode StatusCodeOf(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
    case ErrorKind::kContextOverflow:
      return grpc::StatusCode::INVALID_ARGUMENT;
    case ErrorKind::kUnauthenticated:
      return grpc::StatusCode::UNAUTHENTICATED;
    case ErrorKind::kPermissionDenied:
      return grpc::StatusCode::PERMISSION_DENIED;
    case ErrorKind::kNotFound:
      return grpc::StatusCode::NOT_FOUND;
    case ErrorKind::kOverloaded:
      return grpc::StatusCode::RESOURCE_EXHAUSTED;
    case ErrorKind::kUnavailable:
      return grpc::StatusCode::UNAVAILABLE;
    case ErrorKind::kBadModel:
    case ErrorKind::kInternal:
      break;
  }
  return grpc::StatusCode::INTERNAL;
}

}  // namespace

GenerateRequest FromProto(const v1::GenerateRequest& message) {
  GenerateRequest request{.model = message.model()};
  ValidateNumPrompts(message.batch().prompts_size());
  if (!message.has_batch()) request.prompts.push_back(PromptFromProto(message, message));
  for (const v1::Batch::Prompt& prompt : message.batch().prompts()) {
    request.prompts.push_back(PromptFromProto(prompt, message));
  }
  if (message.has_n()) request.n = message.n();

  if (message.has_max_tokens()) request.max_tokens = message.max_tokens();
  request.min_tokens = message.min_tokens();
  request.stop.assign(message.stop().begin(), message.stop().end());
  request.stop_token_ids.assign(message.stop_token_ids().begin(), message.stop_token_ids().end());
  request.ignore_eos = message.ignore_eos();
  request.format = FormatFromProto(message.format());

  if (message.has_temperature()) request.temperature = message.temperature();
  if (message.has_top_p()) request.top_p = message.top_p();
  if (message.has_top_k()) request.top_k = message.top_k();
  if (message.has_min_p()) request.min_p = message.min_p();
  request.presence_penalty = message.presence_penalty();
  request.frequency_penalty = message.frequency_penalty();
  if (message.has_repetition_penalty()) request.repetition_penalty = message.repetition_penalty();
  for (const auto& entry : message.logit_bias()) request.logit_bias[entry.first] = entry.second;
  if (message.has_seed()) request.seed = message.seed();

  if (message.has_logprobs()) request.logprobs = message.logprobs();
  request.echo = message.echo();
  if (message.has_skip_special_tokens()) {
    request.skip_special_tokens = message.skip_special_tokens();
  }
  request.include_stop_str_in_output = message.include_stop_str_in_output();

  request.priority = message.priority();
  request.cache_salt = message.cache_salt();
  return request;
}

Prompt FromProto(const v1::TokenizeRequest& message) {
  return TextOrChatFromProto(message, message, "`text` or `chat`");
}

void ToProto(const Choice& choice, const Service& service, v1::Choice& message) {
  message.set_index(choice.index);
  message.set_reasoning_content(choice.reasoning);
  message.set_text(choice.text);
  for (const CallPiece& piece : choice.calls) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_index(piece.index);
    call.set_id(piece.id);
    call.set_name(piece.name);
    call.set_arguments_json(piece.arguments);
  }
  message.mutable_token_ids()->Assign(choice.tokens.begin(), choice.tokens.end());
  for (const ScoredToken& score : choice.scores) {
    v1::ScoredToken& scored = *message.add_logprobs();
    scored.set_token_id(score.token);
    scored.set_token_bytes(std::string(service.TokenBytes(score.token)));
    if (score.logprob) scored.set_logprob(*score.logprob);
    scored.set_text_offset(static_cast<int64_t>(score.text_offset));
    for (const TokenLogprob& entry : score.top) {
      v1::Alternative& alternative = *scored.add_top();
      alternative.set_token_id(entry.token);
      alternative.set_token_bytes(std::string(service.TokenBytes(entry.token)));
      alternative.set_logprob(entry.logprob);
    }
  }
  if (choice.end) message.set_finish_reason(FinishReasonToProto(*choice.end));
  message.set_stop_text(choice.stop_string);
}

void ToProto(const Usage& usage, v1::Usage& message) {
  message.set_prompt_tokens(usage.prompt_tokens);
  message.set_cached_tokens(usage.cached_tokens);
  message.set_completion_tokens(usage.completion_tokens);
  message.set_reasoning_tokens(usage.reasoning_tokens);
}

void ToProto(const ModelInfo& model, v1::ModelInfo& message) {
  message.mutable_names()->Assign(model.names.begin(), model.names.end());
  message.set_max_model_len(model.max_model_len);
  message.set_vocab_size(model.vocab_size);
  message.set_device(model.device);
}

grpc::Status ToStatus(const std::exception& failure) {
  // A message may quote the request. It travels percent-encoded in a header, and a client drops
  // headers past 8 KB along with the status code.
  constexpr size_t kMaxMessageBytes = 1024;
  std::string message = failure.what();
  if (message.size() > kMaxMessageBytes) {
    size_t size = kMaxMessageBytes;
    while (size > 0 && (message[size] & 0xC0) == 0x80) --size;
    message.replace(size, std::string::npos, "...");
  }
  const auto* error = dynamic_cast<const Error*>(&failure);
  return {StatusCodeOf(error != nullptr ? error->kind() : ErrorKind::kInternal), message};
}

}  // namespace nibble
