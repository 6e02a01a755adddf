#include "engine/training/example_encoder.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "engine/text/chat/adapt.h"
#include "engine/text/tokenizer/tokenizer.h"

namespace nibble::training {
namespace {

using nlohmann::ordered_json;

template <typename Sequence>
size_t SharedStart(const Sequence& a, const Sequence& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// Appends what follows the first `begin` bytes of `part`.
void AppendChat(const RenderedChat& part, size_t begin, RenderedChat& chat) {
  const size_t size = chat.text.size();
  for (const ByteRange range : part.data_ranges) {
    if (range.end <= begin) continue;
    chat.data_ranges.push_back(
        {size + std::max(range.begin, begin) - begin, size + range.end - begin});
  }
  chat.text.append(part.text, begin);
}

// The template's own text that ends at `end`.
std::string_view OwnTextBefore(const RenderedChat& chat, size_t end) {
  size_t begin = 0;
  for (const ByteRange range : chat.data_ranges) {
    if (range.begin < end) begin = std::min(range.end, end);
  }
  return std::string_view(chat.text).substr(begin, end - begin);
}

// Where the reply starts in `answered`, whose history is printed otherwise than in `prompt`.
// `marked` has another last message, so the two part where the reply has begun. The template may
// have printed some of it by then: all that follows the words with which it ends a prompt.
size_t FindReply(const RenderedChat& prompt, const RenderedChat& answered,
                 const RenderedChat& marked) {
  size_t parting = SharedStart(answered.text, marked.text);
  while (parting > 0 && (answered.text[parting] & 0xC0) == 0x80) --parting;
  const std::string_view lead = OwnTextBefore(answered, parting);
  std::string_view cue = OwnTextBefore(prompt, prompt.text.size());
  for (cue.remove_prefix(cue.size() - std::min(cue.size(), lead.size())); !cue.empty();
       cue.remove_prefix(1)) {
    const size_t found = lead.rfind(cue);
    if (found != std::string_view::npos) return parting - lead.size() + found + cue.size();
  }
  return parting;
}

std::string_view WithoutLineEnds(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
  return text.substr(0, text.find_last_not_of('\n') + 1);
}

// It is in a field of its own, or in tags at the start of the content.
std::string ReasoningOf(const ordered_json& message) {
  std::string text = message.value("reasoning_content", "");
  if (text.empty()) {
    text = message.value("content", "");
    const size_t close = text.find(kThinkClose);
    text.resize(close == std::string::npos ? 0 : close);
    const size_t open = text.find(kThinkOpen);
    if (open != std::string::npos) text.erase(0, open + kThinkOpen.size());
  }
  return std::string(WithoutLineEnds(text));
}

// What the model writes first, where its template prints no reasoning. A prompt that opens the tag
// needs it closed even if there is none, or the reply would be taken for a thought.
RenderedChat UnprintedReasoning(const RenderedChat& prompt, const ordered_json& message) {
  const std::string_view cue = WithoutLineEnds(OwnTextBefore(prompt, prompt.text.size()));
  const bool is_open = cue.ends_with(kThinkOpen);
  const std::string reasoning = ReasoningOf(message);
  if (cue.ends_with(kThinkClose) || (!is_open && reasoning.empty())) return {};
  RenderedChat chat{is_open ? "" : std::string(kThinkOpen) + "\n"};
  if (!reasoning.empty()) {
    chat.data_ranges.push_back({chat.text.size(), chat.text.size() + reasoning.size()});
  }
  chat.text.append(reasoning).append("\n").append(kThinkClose).append("\n\n");
  return chat;
}

void AddReply(const std::vector<int32_t>& prompt, const std::vector<int32_t>& reply,
              TrainingExample& sequences) {
  if (sequences.empty() ||
      SharedStart(sequences.back().tokens, prompt) < sequences.back().tokens.size()) {
    sequences.emplace_back();
  }
  TrainingSequence& sequence = sequences.back();
  sequence.tokens = prompt;
  sequence.learned.resize(prompt.size(), false);
  sequence.tokens.insert(sequence.tokens.end(), reply.begin(), reply.end());
  sequence.learned.resize(sequence.tokens.size(), true);
  sequence.tokens.shrink_to_fit();
}

}  // namespace

ExampleEncoder::ExampleEncoder(const DatasetFormat& format)
    : format_(format),
      with_tools_(ProbeDialect(format.chat_template, /*has_tools=*/true)),
      without_tools_(ProbeDialect(format.chat_template, /*has_tools=*/false)) {}

EncodedExample ExampleEncoder::Encode(Transcript transcript) const {
  ordered_json messages = std::exchange(transcript.messages, ordered_json::array());
  const Dialect& dialect = DialectOf(transcript);
  if (dialect.prints_calls && !dialect.prints_parallel_calls) SplitParallelCalls(messages);

  const size_t max_length = format_.max_length;
  EncodedExample example;
  bool is_learned = false;  // A turn that was split off has no weight, and takes the last.
  for (ordered_json& message : messages) {
    is_learned = message.value("weight", is_learned);
    message.erase("weight");
    if (message["role"] != "assistant" || !is_learned || transcript.messages.empty()) {
      transcript.messages.push_back(std::move(message));
      continue;
    }
    const RenderedChat prompt = Render(transcript, /*add_generation_prompt=*/true);
    const std::vector<int32_t> prompt_tokens = Tokenize(prompt);
    transcript.messages.push_back(std::move(message));
    if (prompt_tokens.empty()) continue;
    example.truncated = prompt_tokens.size() >= max_length;
    if (example.truncated) break;

    std::vector<int32_t> reply =
        TokenizeReply(prompt, prompt_tokens, RenderReply(prompt, transcript));
    example.truncated = prompt_tokens.size() + reply.size() > max_length;
    if (example.truncated) reply.resize(max_length - prompt_tokens.size());
    if (!reply.empty()) AddReply(prompt_tokens, reply, example.sequences);
    if (example.truncated) break;
  }
  return example;
}

const Dialect& ExampleEncoder::DialectOf(const Transcript& transcript) const {
  return transcript.tools.empty() ? without_tools_ : with_tools_;
}

RenderedChat ExampleEncoder::Render(Transcript transcript, bool add_generation_prompt) const {
  AdaptConversation(DialectOf(transcript), transcript.messages, transcript.tools);
  return format_.chat_template.Render(
      {.messages = &transcript.messages,
       .tools = transcript.tools.empty() ? nullptr : &transcript.tools,
       .variables = &transcript.variables,
       .add_generation_prompt = add_generation_prompt});
}

// What the model should write after `prompt`, for the last message of `answered`.
RenderedChat ExampleEncoder::RenderReply(const RenderedChat& prompt,
                                         const Transcript& answered) const {
  const RenderedChat whole = Render(answered, /*add_generation_prompt=*/false);
  size_t begin = prompt.text.size();
  if (!whole.text.starts_with(prompt.text)) {
    Transcript marked = answered;
    marked.messages.back() = {{"role", "assistant"}, {"content", "\x01"}};
    begin = FindReply(prompt, whole, Render(std::move(marked), /*add_generation_prompt=*/false));
  }
  RenderedChat reply;
  if (whole.text.find(kThinkClose, begin) == std::string::npos) {
    reply = UnprintedReasoning(prompt, answered.messages.back());
    // A template that cuts reasoning out of the content leaves the line ends that followed it.
    while (!reply.text.empty() && whole.text[begin] == '\n') ++begin;
  }
  AppendChat(whole, begin, reply);
  return reply;
}

std::vector<int32_t> ExampleEncoder::Tokenize(const RenderedChat& chat) const {
  return format_.tokenizer.EncodeChat(chat.text, chat.data_ranges);
}

std::vector<int32_t> ExampleEncoder::TokenizeReply(const RenderedChat& prompt,
                                                   const std::vector<int32_t>& prompt_tokens,
                                                   const RenderedChat& reply) const {
  // Alone, a text may be given a leading space. After the prompt, its start may merge with the
  // prompt's last token, which a model that is given that token cannot write.
  RenderedChat joined = prompt;
  AppendChat(reply, 0, joined);
  std::vector<int32_t> tokens = Tokenize(joined);
  if (SharedStart(tokens, prompt_tokens) == prompt_tokens.size()) {
    tokens.erase(tokens.begin(), tokens.begin() + std::ssize(prompt_tokens));
  } else {
    tokens = Tokenize(reply);
  }

  const std::vector<int32_t>& ends = format_.end_tokens;
  const auto end = std::find_first_of(tokens.begin(), tokens.end(), ends.begin(), ends.end());
  if (end != tokens.end()) {
    tokens.erase(end + 1, tokens.end());
  } else if (!ends.empty()) {
    tokens.push_back(format_.tokenizer.eos_id().value_or(ends.front()));
  }
  return tokens;
}

}  // namespace nibble::training
