#include "engine/model/open_model.h"

#include <algorithm>
#include <future>
#include <limits>
#include <set>
#include <utility>

#include "engine/base/error.h"
#include "engine/checkpoint/gguf/file.h"
#include "engine/text/chat/template_files.h"
#include "engine/text/tokenizer/gguf_spec.h"

namespace nibble {
namespace {

// An id outside the vocabulary is how some files say that there is no such token.
std::optional<int32_t> FindGgufToken(const GgufFile& file, const std::string& role,
                                     int64_t num_tokens) {
  const JsonNode setting = file["tokenizer.ggml." + role + "_token_id"];
  if (!setting.present()) return std::nullopt;
  const int64_t id = setting.Integer(-1, std::numeric_limits<uint32_t>::max());
  return id >= 0 && id < num_tokens ? std::optional<int32_t>(id) : std::nullopt;
}

Tokenizer ReadGgufTokenizer(const GgufFile& file) {
  const std::string prefix = "tokenizer.ggml.";
  GgufVocabulary vocabulary{.architecture = file["general.architecture"].String(),
                            .model = file[prefix + "model"].String(),
                            .pre = file[prefix + "pre"].StringOr(""),
                            .tokens = file.Strings(prefix + "tokens"),
                            .token_types = file.Numbers(prefix + "token_type"),
                            .scores = file.Numbers(prefix + "scores"),
                            .merges = file.Strings(prefix + "merges"),
                            .add_eos = file[prefix + "add_eos_token"].BoolOr(false),
                            .add_space_prefix = file[prefix + "add_space_prefix"].BoolOr(true)};
  vocabulary.bos_id = FindGgufToken(file, "bos", std::ssize(vocabulary.tokens));
  vocabulary.eos_id = FindGgufToken(file, "eos", std::ssize(vocabulary.tokens));
  vocabulary.unknown_id = FindGgufToken(file, "unknown", std::ssize(vocabulary.tokens));
  if (const JsonNode add_bos = file[prefix + "add_bos_token"]; add_bos.present()) {
    vocabulary.add_bos = add_bos.Bool();
  }
  try {
    return Tokenizer(MakeGgufTokenizerSpec(std::move(vocabulary)));
  } catch (const Error& error) {
    throw Error(error.kind(), file.path().string() + ": " + error.what());
  }
}

TemplateFiles ReadGgufTemplates(const GgufFile& file) {
  TemplateFiles files;
  for (const auto& [name, key] : {std::pair{"default", "tokenizer.chat_template"},
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    if (file[key].present()) files.sources[name] = file[key].String();
  }
  const std::vector<std::string> tokens = file.Strings("tokenizer.ggml.tokens");
  for (const auto& [name, role] : {std::pair{"bos_token", "bos"},
                                   {"eos_token", "eos"},
                                   {"unk_token", "unknown"},
                                   {"pad_token", "padding"}}) {
    const std::optional<int32_t> id = FindGgufToken(file, role, std::ssize(tokens));
    if (id) files.special_tokens[name] = tokens[*id];
  }
  return files;
}

std::vector<int32_t> GatherEndTokens(const Model& model, const Tokenizer& tokenizer, bool is_gguf) {
  std::set<int32_t> tokens(model.stop_tokens.begin(), model.stop_tokens.end());
  if (const auto eos = tokenizer.eos_id()) tokens.insert(*eos);
  for (int32_t id = 0; is_gguf && id < tokenizer.vocab_size(); ++id) {
    if (tokenizer.IsSpecial(id) && SpellsEndOfTurn(tokenizer.TokenBytes(id))) tokens.insert(id);
  }
  // One outside the vocabulary is never generated, and the engine refuses requests that name it.
  return {tokens.lower_bound(0), tokens.lower_bound(model.program.vocab_size)};
}

}  // namespace

Tokenizer OpenTokenizer(const std::filesystem::path& path) {
  const std::optional<std::filesystem::path> gguf = FindGgufModel(path);
  if (!gguf) return Tokenizer::FromFolder(path);
  return ReadGgufTokenizer(GgufFile(*gguf, GgufFile::Extent::kHeader));
}

OpenedModel OpenModel(const std::filesystem::path& path, const OpenOptions& options) {
  auto reading_tokenizer = std::async(std::launch::async, OpenTokenizer, path);
  Model model = LoadModel(path, options.quantization, options.served_context);
  const std::optional<std::filesystem::path> gguf = FindGgufModel(path);
  ChatTemplate chat_template =
      ChatTemplate::Compile(gguf ? ReadGgufTemplates(GgufFile(*gguf)) : ReadTemplateFiles(path),
                            options.chat_template_file);
  Tokenizer tokenizer = reading_tokenizer.get();
  model.program.vocab_size = std::min(model.program.vocab_size, tokenizer.vocab_size());
  std::vector<int32_t> end_tokens = GatherEndTokens(model, tokenizer, gguf.has_value());
  return {std::move(model), std::move(tokenizer), std::move(chat_template), std::move(end_tokens)};
}

}  // namespace nibble
