#include "tests/fuzz/targets.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/ordered_json.h"
#include "engine/checkpoint/gguf/file.h"
#include "engine/model/open_model.h"
#include "engine/text/chat/template_files.h"
#include "engine/text/chat/variables.h"
#include "engine/text/grammar/compiler.h"
#include "engine/text/jinja/template.h"
#include "engine/text/tokenizer/unicode.h"
#include "engine/training/dataset.h"
#include "kernels/sampling.h"
#include "server/http/tuning/multipart.h"
#include "server/service/call_parser.h"
#include "server/service/reasoning_parser.h"
#include "tests/support/byte_tokenizer.h"

namespace nibble::fuzz {
namespace {

void Require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("broken: ") + rule);
}

// An input has several parts, with a zero byte after each but the last.
std::string_view TakePart(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('\0'));
  input.remove_prefix(std::min(input.size(), part.size() + 1));
  return part;
}

unsigned TakeByte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return byte;
}

// For the parsers that read files.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directory(folder); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  std::filesystem::path Write(const char* name, std::string_view bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("nibble-fuzz-" + std::to_string(getpid()));
};

const Tokenizer& Bytes() {
  static const Tokenizer tokenizer = test::MakeByteTokenizer();
  return tokenizer;
}

void DecodeWeights(const WeightSource& weights) {
  WeightRowBuffer buffer(weights.format(), weights.rows(), weights.cols());
  weights.ReadRows(0, weights.rows(), buffer.rows());
}

void DecodeModel(const Model& model) {
  for (const Op& op : model.program.ops) {
    if (const auto* embed = std::get_if<EmbedOp>(&op)) DecodeWeights(*embed->table);
    if (const auto* linear = std::get_if<LinearOp>(&op)) DecodeWeights(*linear->weights);
    if (const auto* logits = std::get_if<LogitsOp>(&op)) DecodeWeights(*logits->head);
  }
}

void UseTokenizer(const Tokenizer& tokenizer, std::string_view text) {
  const ByteRange half{0, ValidUtf8Size(text.substr(0, text.size() / 2))};
  for (const std::vector<int32_t>& ids :
       {tokenizer.Encode(text, true),
        tokenizer.EncodeChat(text, {&half, half.end > 0 ? 1U : 0U})}) {
    for (const int32_t id : ids) Require(id >= 0 && id < tokenizer.vocab_size(), "ids are known");
    const std::string decoded = tokenizer.Decode(ids, /*skip_special_tokens=*/false);
    Require(ValidUtf8Size(decoded) == decoded.size(), "decoded text is UTF-8");
  }
}

// config.json, and model.safetensors.
void FuzzSafetensors(std::string_view input) {
  const Scratch scratch;
  scratch.Write("config.json", TakePart(input));
  const SafetensorsFile file(scratch.Write("model.safetensors", input));
  for (const auto& [name, tensor] : file.tensors()) tensor.ReadAll<uint8_t>();
  DecodeModel(LoadModel(scratch.folder, Quantization::kNone));
}

void FuzzGguf(std::string_view input) {
  const Scratch scratch;
  const std::filesystem::path path = scratch.Write("model.gguf", input);
  if (GgufFile(path, GgufFile::Extent::kHeader)["tokenizer.ggml.model"].present()) {
    UseTokenizer(OpenTokenizer(path), "<s> ab é\n12 ba</s>");
  }
  DecodeModel(LoadModel(path, Quantization::kNone));
}

// tokenizer.json, tokenizer_config.json, and a text.
void FuzzTokenizer(std::string_view input) {
  const Scratch scratch;
  scratch.Write("tokenizer.json", TakePart(input));
  scratch.Write("tokenizer_config.json", TakePart(input));
  UseTokenizer(Tokenizer::FromFolder(scratch.folder), input);
}

// A template, and a JSON object of its variables.
void FuzzTemplate(std::string_view input) {
  constexpr size_t kFewSteps = 100'000;
  const jinja::Template parsed(TakePart(input));
  nlohmann::ordered_json variables;
  if (ParseOrderedJson(input, variables)) variables = nullptr;
  static const auto messages = nlohmann::ordered_json::parse(
      R"([{"role": "user", "content": " Hé <s> "}, {"role": "assistant", "tool_calls":
          [{"function": {"name": "f", "arguments": {"a": [1, 2.5, null]}}}]}])");
  const jinja::Text text = parsed.Render(
      MakeTemplateVariables({.messages = &messages, .variables = &variables}, {}, {}), kFewSteps);
  size_t end = 0;
  for (const jinja::Run& run : text.Runs()) {
    Require(run.begin >= end && run.end <= text.view().size(), "runs ascend within the text");
    end = run.end;
  }
}

// A byte for the kind of constraint and for the walk through it, and then its source.
void FuzzGrammar(std::string_view input) {
  const unsigned choice = TakeByte(input);
  const std::string source(input);
  const bool is_schema = choice % 3 != 0;
  const GrammarCompiler compiler(Bytes(), Bytes().vocab_size());
  const auto grammar = compiler.Compile(!is_schema        ? Constraint::Regex(source)
                                        : choice % 3 == 1 ? Constraint::Schema(source)
                                                          : Constraint::LenientSchema(source));
  const auto cursor = grammar->Start();
  std::minstd_rand random(choice);
  for (std::string text; text.size() < 64;) {
    const auto mask = cursor->Mask();
    if (mask->may_end) Require(ValidUtf8Size(text) == text.size(), "a whole reply is UTF-8");
    // A number may be past what a double holds.
    if (mask->may_end && is_schema && text.find_first_of("eE") == std::string::npos) {
      Require(nlohmann::json::accept(text), "a whole reply is JSON");
    }
    std::vector<int32_t> allowed;
    for (int32_t byte = 0; byte < 256; ++byte) {
      if ((mask->words[byte / 32] & MaskBit(byte)) != 0) allowed.push_back(byte);
    }
    if (allowed.empty()) return;
    const int32_t token = allowed[random() % allowed.size()];
    cursor->Advance(token);
    text += static_cast<char>(token);
  }
}

// Everything but the ids, which may be random.
std::string ParseReply(const ReplyShape& shape, std::string_view reply, size_t piece_size) {
  ReasoningParser reasoning_parser(shape.thinking);
  CallParser call_parser(shape);
  std::string reasoning;
  std::string text;
  std::string calls;
  do {
    const std::string_view piece = reply.substr(0, piece_size);
    reply.remove_prefix(piece.size());
    std::vector<CallPiece> pieces;
    text += call_parser.Push(reasoning_parser.Push(piece, reply.empty(), reasoning), reply.empty(),
                             pieces);
    for (const CallPiece& call : pieces) calls += call.name + call.arguments;
  } while (!reply.empty());
  return reasoning + '\0' + text + '\0' + calls;
}

// A byte for the format, a byte for the size of the pieces, and a reply.
void FuzzToolCalls(std::string_view input) {
  constexpr CallFormat kFormats[] = {kHermesCalls, kLlamaCalls, kMistralCalls, kPhiCalls,
                                     kFallbackCalls};
  const unsigned choice = TakeByte(input);
  const size_t piece_size = 1 + TakeByte(input) % 16;
  const ReplyShape shape{.thinking = static_cast<Thinking>(choice / 5 % 3),
                         .format = kFormats[choice % 5],
                         .tool_names = {"f", "find"},
                         .must_call = (choice & 32) != 0,
                         .parallel_calls = (choice & 64) == 0,
                         .text_is_bound = (choice & 128) != 0};
  Require(ParseReply(shape, input, piece_size) == ParseReply(shape, input, input.size()),
          "the result does not depend on where the pieces are cut");
}

// The Content-Type, and the body.
void FuzzMultipart(std::string_view input) {
  const std::string_view content_type = TakePart(input);
  for (const http::FormPart& part : http::ParseMultipart(content_type, input)) {
    Require(input.find(part.content) != std::string_view::npos, "content is a piece of the body");
  }
}

// Each takes another way through the encoder: one is plain and ignores tools, one opens the
// reasoning and moves the system message, and one takes a single call a turn and drops reasoning.
ChatTemplate TrainingTemplate(unsigned choice) {
  const auto compile = [](const char* source) {
    return ChatTemplate::Compile({.sources = {{"default", source}}}, {});
  };
  static const ChatTemplate templates[] = {
      compile("{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
              "{% if add_generation_prompt %}<s>assistant:{% endif %}"),
      compile("{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] }}"
              "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}|"
              "{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"),
      compile("{{ tools | tojson }}{% for m in messages %}<s>{% if loop.last %}"
              "{{ m.reasoning_content }}{% endif %}{{ m.content }}{% if m.tool_calls %}"
              "{{ m.tool_calls[0] | tojson }}{% endif %}</s>{% endfor %}"
              "{% if add_generation_prompt %}<s>{% endif %}")};
  return templates[choice % 3];
}

// A byte for the template and the length, and a file.
void FuzzTrainingData(std::string_view input) {
  const unsigned choice = TakeByte(input);
  const ChatTemplate chat_template = TrainingTemplate(choice);
  const DatasetFormat format{
      Bytes(), chat_template, {test::kEosToken}, static_cast<int>(8 * choice + 1)};
  const Scratch scratch;
  const Dataset dataset = LoadDataset(scratch.Write("data", input), format);
  for (const TrainingExample& example : dataset.examples) {
    Require(!example.empty(), "an example has a sequence");
    for (const TrainingSequence& sequence : example) {
      Require(std::ssize(sequence.tokens) <= format.max_length, "sequences fit");
      Require(sequence.learned.size() == sequence.tokens.size(), "each token has a mark");
      Require(sequence.learned.back() && !sequence.learned.front(), "a prompt precedes a reply");
    }
  }
}

}  // namespace

Target FindTarget(std::string_view name) {
  constexpr std::pair<std::string_view, Target> kTargets[] = {
      {"safetensors", FuzzSafetensors}, {"gguf", FuzzGguf},
      {"tokenizer", FuzzTokenizer},     {"template", FuzzTemplate},
      {"grammar", FuzzGrammar},         {"tool_calls", FuzzToolCalls},
      {"multipart", FuzzMultipart},     {"training_data", FuzzTrainingData}};
  for (const auto& [known, target] : kTargets) {
    if (known == name) return target;
  }
  std::cerr << "the target must be one of:";
  for (const auto& [known, target] : kTargets) std::cerr << ' ' << known;
  std::cerr << '\n';
  std::exit(2);
}

}  // namespace nibble::fuzz
