#include "engine/text/tokenizer/json_spec.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "engine/text/tokenizer/json_document.h"
#include "engine/text/tokenizer/split_patterns.h"

namespace nibble {
namespace {

using nlohmann::json;

[[noreturn]] void Unsupported(const std::string& what) {
  throw Error(ErrorKind::kBadModel, what + " is not supported");
}

// A field that is absent reads as null.
const json& Field(const json& object, const char* name) {
  static const json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

int32_t TokenIdOf(const json& id) {
  if (!id.is_number_integer()) throw Error(ErrorKind::kBadModel, "a token id is not an integer");
  return CheckedTokenId(id.get<int64_t>());
}

bool Flag(const json& object, const char* name, bool otherwise = false) {
  const json& value = Field(object, name);
  return value.is_null() ? otherwise : value.get<bool>();
}

std::string Text(const json& object, const char* name) {
  return object.at(name).get<std::string>();
}

// The steps of a stage, which is null, one step, or a Sequence that lists more under `list_name`.
std::vector<const json*> StepsOf(const json& stage, const char* list_name) {
  if (stage.is_null()) return {};
  if (Text(stage, "type") != "Sequence") return {&stage};
  std::vector<const json*> steps;
  for (const json& child : stage.at(list_name)) {
    for (const json* step : StepsOf(child, list_name)) steps.push_back(step);
  }
  constexpr size_t kMaxSteps = 64;  // Splitting a text recurses once for each.
  if (steps.size() > kMaxSteps) {
    Unsupported("a sequence of more than " + std::to_string(kMaxSteps) + " " + list_name);
  }
  return steps;
}

TextPattern ReadPattern(const json& step) {
  const json& pattern = step.at("pattern");
  const bool is_regex = pattern.contains("Regex");
  return {Text(pattern, is_regex ? "Regex" : "String"), is_regex};
}

NormalizerRule ReadNormalizer(const json& step) {
  const std::string type = Text(step, "type");
  if (type == "Prepend") return PrefixRule{Text(step, "prepend")};
  if (type == "Replace") return ReplaceRule{ReadPattern(step), Text(step, "content")};
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return UnicodeFormRule{.composed = type.back() == 'C', .compatibility = type[2] == 'K'};
  }
  Unsupported("the normalizer " + type);
}

SplitRule::Behavior ReadSplitBehavior(const std::string& name) {
  if (name == "Isolated") return SplitRule::Behavior::kIsolated;
  if (name == "Removed") return SplitRule::Behavior::kRemoved;
  if (name == "Contiguous") return SplitRule::Behavior::kContiguous;
  if (name == "MergedWithPrevious") return SplitRule::Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitRule::Behavior::kMergedWithNext;
  Unsupported("the split behavior " + name);
}

// Older files say `add_prefix_space` in place of a scheme.
std::string ReadPrependScheme(const json& metaspace) {
  if (!Flag(metaspace, "add_prefix_space", true)) return "never";
  std::string scheme = metaspace.value("prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    Unsupported("the prepend scheme " + scheme);
  }
  return scheme;
}

void ReadMetaspace(const json& step, std::vector<PreTokenizerRule>& rules) {
  const std::string mark = Text(step, "replacement");
  const std::string scheme = ReadPrependScheme(step);
  rules.emplace_back(ReplaceRule{{" "}, mark});
  if (scheme != "never") {
    rules.emplace_back(
        PrefixRule{.prefix = mark, .unless_present = true, .first_piece_only = scheme == "first"});
  }
  if (Flag(step, "split", true)) {
    rules.emplace_back(SplitRule{{mark}, SplitRule::Behavior::kMergedWithNext});
  }
}

void ReadPreTokenizer(const json& step, TokenizerSpec& spec) {
  const std::string type = Text(step, "type");
  std::vector<PreTokenizerRule>& rules = spec.pre_tokenizer;
  if (spec.bpe.byte_level) Unsupported("the pre-tokenizer " + type + " after ByteLevel");
  if (type == "Split") {
    rules.emplace_back(SplitRule{ReadPattern(step), ReadSplitBehavior(Text(step, "behavior")),
                                 Flag(step, "invert")});
  } else if (type == "Digits") {
    rules.emplace_back(
        SplitRule{{Flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)", true}});
  } else if (type == "Metaspace") {
    ReadMetaspace(step, rules);
  } else if (type == "ByteLevel") {
    if (Flag(step, "add_prefix_space")) {
      rules.emplace_back(PrefixRule{.prefix = " ", .unless_present = true});
    }
    if (Flag(step, "use_regex", true)) rules.emplace_back(SplitRule{{kGpt2SplitPattern, true}});
    spec.bpe.byte_level = true;
  } else {
    Unsupported("the pre-tokenizer " + type);
  }
}

void ReadPostProcessor(const json& step, TokenizerSpec& spec) {
  const std::string type = Text(step, "type");
  if (type == "ByteLevel") return;  // It changes offsets alone.
  if (type != "TemplateProcessing") Unsupported("the post-processor " + type);
  std::vector<int32_t> leading;
  std::vector<int32_t>* side = &leading;
  for (const json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      side = &spec.trailing_ids;
      continue;
    }
    const std::string name = Text(item.at("SpecialToken"), "id");
    for (const json& id : step.at("special_tokens").at(name).at("ids")) {
      side->push_back(TokenIdOf(id));
    }
  }
  spec.leading_ids.insert(spec.leading_ids.begin(), leading.begin(), leading.end());
}

DecoderSpec ReadDecoder(const json& stage) {
  const std::vector<const json*> steps = StepsOf(stage, "decoders");
  if (steps.empty()) Unsupported("a tokenizer without a decoder");
  DecoderSpec decoder;
  bool fused = false;  // The tokens have become one string, so a Strip is of the whole text.
  for (const json* step : steps) {
    const std::string type = Text(*step, "type");
    const bool is_first = step == steps.front();
    if (type == "ByteLevel" && is_first) {
      decoder.byte_level = fused = true;
    } else if (type == "Metaspace" && is_first) {
      decoder.space_mark = Text(*step, "replacement");
      decoder.strip_leading_space = ReadPrependScheme(*step) != "never";
    } else if (type == "Replace" && is_first && Text(*step, "content") == " " &&
               !ReadPattern(*step).is_regex) {
      decoder.space_mark = ReadPattern(*step).text;
    } else if (type == "ByteFallback" && !fused) {
      decoder.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && Text(*step, "content") == " " &&
               step->at("start") == 1 && step->at("stop") == 0) {
      decoder.strip_leading_space = true;
    } else {
      Unsupported("the decoder " + step->dump());
    }
  }
  return decoder;
}

std::optional<int32_t> FindInVocabulary(const BpeSpec& bpe, const std::string& spelling) {
  const auto found = std::find(bpe.tokens.begin(), bpe.tokens.end(), spelling);
  if (spelling.empty() || found == bpe.tokens.end()) return std::nullopt;
  return static_cast<int32_t>(found - bpe.tokens.begin());
}

void ReadBpeOptions(const json& model, BpeSpec& bpe) {
  // The oldest files name no type, but only a BPE has merges.
  const std::string type = model.value("type", bpe.merges.empty() ? "of no named type" : "BPE");
  if (type != "BPE") Unsupported("the model " + type);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const json& value = Field(model, option);
    const bool is_off = value.is_null() || value == 0 || value == json("");
    if (!is_off) Unsupported(std::string("BPE with ") + option);
  }
  if (bpe.tokens.empty()) throw Error(ErrorKind::kBadModel, "the vocabulary is empty");
  bpe.byte_fallback = Flag(model, "byte_fallback");
  bpe.ignore_merges = Flag(model, "ignore_merges");
  bpe.fuse_unknown = Flag(model, "fuse_unk");
  if (!Field(model, "unk_token").is_null()) {
    bpe.unknown_id = FindInVocabulary(bpe, Text(model, "unk_token"));
  }
}

AddedToken ReadAddedToken(const json& entry, int64_t id) {
  const bool special = Flag(entry, "special");
  return {.id = CheckedTokenId(id),
          .content = Text(entry, "content"),
          .special = special,
          .normalized = Flag(entry, "normalized", !special),
          .single_word = Flag(entry, "single_word"),
          .lstrip = Flag(entry, "lstrip"),
          .rstrip = Flag(entry, "rstrip")};
}

using AddedTokensById = std::map<int32_t, AddedToken>;

void ReadTokenizerJson(std::string_view text, TokenizerSpec& spec, AddedTokensById& added) {
  const json root = ParseTokenizerDocument(text, spec.bpe);
  ReadBpeOptions(root.at("model"), spec.bpe);
  for (const json* step : StepsOf(Field(root, "normalizer"), "normalizers")) {
    spec.normalizer.push_back(ReadNormalizer(*step));
  }
  for (const json* step : StepsOf(Field(root, "pre_tokenizer"), "pretokenizers")) {
    ReadPreTokenizer(*step, spec);
  }
  for (const json* step : StepsOf(Field(root, "post_processor"), "processors")) {
    ReadPostProcessor(*step, spec);
  }
  spec.decoder = ReadDecoder(Field(root, "decoder"));
  for (const json& entry : Field(root, "added_tokens")) {
    const AddedToken token = ReadAddedToken(entry, TokenIdOf(entry.at("id")));
    added[token.id] = token;
  }
}

// The id of a token that the configuration names for a role, which makes it a special token.
std::optional<int32_t> ReadNamedToken(const json& named, const BpeSpec& bpe,
                                      AddedTokensById& added) {
  if (named.is_null()) return std::nullopt;
  const std::string content = named.is_object() ? Text(named, "content") : named.get<std::string>();
  for (auto& [id, token] : added) {
    if (token.content != content) continue;
    token.special = true;
    return id;
  }
  const std::optional<int32_t> id = FindInVocabulary(bpe, content);
  if (id) added[*id] = {.id = *id, .content = content, .special = true};
  return id;
}

// `add_bos_token` is not read: like transformers, we leave that to the post-processor.
void ReadTokenizerConfig(const json& config, TokenizerSpec& spec, AddedTokensById& added) {
  for (const auto& entry : Field(config, "added_tokens_decoder").items()) {
    const std::string& key = entry.key();
    int64_t id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    const AddedToken token = ReadAddedToken(entry.value(), id);
    added[token.id] = token;
  }
  spec.bos_id = ReadNamedToken(Field(config, "bos_token"), spec.bpe, added);
  spec.eos_id = ReadNamedToken(Field(config, "eos_token"), spec.bpe, added);
}

template <typename Read>
void NamingFileOnError(const std::filesystem::path& path, const Read& read) {
  try {
    read();
  } catch (const Error& error) {
    throw Error(ErrorKind::kBadModel, path.string() + ": " + error.what());
  } catch (const json::exception& error) {
    throw Error(ErrorKind::kBadModel, path.string() + " is malformed: " + error.what());
  }
}

}  // namespace

TokenizerSpec ReadTokenizerSpec(const std::filesystem::path& folder) {
  TokenizerSpec spec;
  AddedTokensById added;
  const std::filesystem::path main_path = folder / "tokenizer.json";
  const std::string text = ReadTextFile(main_path);
  NamingFileOnError(main_path, [&] { ReadTokenizerJson(text, spec, added); });

  const std::filesystem::path config_path = folder / "tokenizer_config.json";
  if (std::filesystem::exists(config_path)) {
    const json config = ReadJsonFile(config_path);
    NamingFileOnError(config_path, [&] { ReadTokenizerConfig(config, spec, added); });
  }
  for (auto& [id, token] : added) spec.added_tokens.push_back(std::move(token));
  return spec;
}

}  // namespace nibble
