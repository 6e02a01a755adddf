#include "engine/text/tokenizer/gguf_spec.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>
#include <tuple>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/tokenizer/bpe_tables.h"
#include "engine/text/tokenizer/byte_alphabet.h"
#include "engine/text/tokenizer/json_document.h"
#include "engine/text/tokenizer/split_patterns.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

// The values of tokenizer.ggml.token_type.
enum GgufTokenType { kNormalToken = 1, kUnknownToken, kControlToken, kUserToken, kUnusedToken };

constexpr const char* kSentencePieceSpace = "▁";
constexpr size_t kSentencePieceSpaceBytes = std::string_view(kSentencePieceSpace).size();

constexpr std::string_view kTurnEndings[] = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",
                                             "<|eom_id|>",    "<|im_end|>",      "<|end|>",
                                             "<end_of_turn>"};
constexpr std::string_view kTurnBeginnings[] = {
    "<|start_header_id|>", "<|end_header_id|>", "<|im_start|>", "<|system|>", "<|user|>",
    "<|assistant|>",       "<start_of_turn>"};

struct NamedSplitting {
  std::string_view name;
  const char* pattern;
  bool isolates_digits = false;
  bool composes = false;  // NFC.
  bool ignores_merges = false;
  bool adds_bos = false;  // Unless the file says.
};

constexpr NamedSplitting kNamedSplittings[] = {
    {.name = "llama-bpe", .pattern = kLlama3SplitPattern, .ignores_merges = true, .adds_bos = true},
    {.name = "llama3", .pattern = kLlama3SplitPattern, .ignores_merges = true, .adds_bos = true},
    {.name = "llama-v3", .pattern = kLlama3SplitPattern, .ignores_merges = true, .adds_bos = true},
    {.name = "smaug-bpe", .pattern = kLlama3SplitPattern},
    {.name = "dbrx", .pattern = kLlama3SplitPattern},  // Phi-4.
    {.name = "qwen2", .pattern = kQwen2SplitPattern, .composes = true},
    {.name = "deepseek-r1-qwen", .pattern = kQwen2SplitPattern, .composes = true},
    {.name = "tekken", .pattern = kTekkenSplitPattern, .ignores_merges = true, .adds_bos = true},
    {.name = "gpt-4o", .pattern = kO200kSplitPattern},  // Phi-4-mini.
    {.name = "smollm", .pattern = kGpt2SplitPattern, .isolates_digits = true},
    {.name = "gpt-2", .pattern = kGpt2SplitPattern},
};

[[noreturn]] void RefuseVocabulary(const std::string& key, const std::string& problem) {
  throw Error(ErrorKind::kBadModel, "tokenizer.ggml." + key + " " + problem);
}

const NamedSplitting& FindSplitting(const std::string& name) {
  std::string served;
  for (const NamedSplitting& splitting : kNamedSplittings) {
    if (splitting.name == name) return splitting;
    served.append(served.empty() ? "" : ", ").append(splitting.name);
  }
  if (name.empty()) RefuseVocabulary("pre", "is missing, so the file is too old; convert it again");
  RefuseVocabulary("pre",
                   "is \"" + name + "\", which is not supported (supported: " + served + ")");
}

// Much-used files of Phi-3 and Gemma type these as ordinary tokens. Left so, they would end no
// reply, and a message could spell them.
bool MarksTurn(std::string_view token) {
  return SpellsEndOfTurn(token) || std::find(std::begin(kTurnBeginnings), std::end(kTurnBeginnings),
                                             token) != std::end(kTurnBeginnings);
}

// The file has no place for an added token's flags, so they are those of the family's tokenizer.
AddedToken RestoreAddedToken(const GgufVocabulary& vocabulary, int32_t id, const std::string& token,
                             bool special) {
  AddedToken added{.id = id, .content = token, .special = special};
  // The converter spells Gemma's runs of space marks as spaces; the normalizer turns them back.
  added.normalized =
      vocabulary.model == "llama" && !special && token.find(' ') != std::string::npos;
  if (vocabulary.pre == "dbrx") {  // Phi-4, which is also published as a Llama.
    added.lstrip = added.rstrip = token.starts_with("<|");
  } else if (vocabulary.architecture == "phi3") {
    added.rstrip = token != "<unk>" && token != "<s>" && token != "<|endoftext|>" &&
                   token != "<|endofprompt|>";
  }
  return added;
}

// Some releases of Phi-4 name the ordinary token for U+FFFD as their unknown token. The converter
// stores it decoded, but the merges need its byte-level spelling.
void RespellUnknownToken(GgufVocabulary& vocabulary) {
  constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
  const std::optional<int32_t> id = vocabulary.unknown_id;
  if (!id || vocabulary.tokens[*id] != kReplacement) return;
  vocabulary.tokens[*id].clear();
  AppendByteLevelSpelling(kReplacement, vocabulary.tokens[*id]);
  if (*id < std::ssize(vocabulary.token_types)) vocabulary.token_types[*id] = kNormalToken;
}

// Padding is typed as unused or, in older files, as unknown. It loses its made-up spelling.
void SortOutTokens(GgufVocabulary& vocabulary, TokenizerSpec& spec) {
  std::vector<std::string>& tokens = spec.bpe.tokens = std::move(vocabulary.tokens);
  if (vocabulary.token_types.empty()) vocabulary.token_types.assign(tokens.size(), kNormalToken);
  if (vocabulary.token_types.size() != tokens.size()) {
    RefuseVocabulary("token_type", "must have an entry for each token");
  }
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    const auto is = [&](int type) { return vocabulary.token_types[id] == type; };
    const bool is_padding =
        is(kUnusedToken) || (is(kUnknownToken) && tokens[id].starts_with("[PAD"));
    const bool special = is(kControlToken) || (is(kUnknownToken) && !is_padding) ||
                         id == vocabulary.bos_id || id == vocabulary.eos_id ||
                         MarksTurn(tokens[id]);
    if (ValidUtf8Size(tokens[id]) != tokens[id].size()) {
      RefuseVocabulary("tokens", "is not UTF-8 at token " + std::to_string(id));
    }
    if (special || is(kUserToken)) {
      spec.added_tokens.push_back(RestoreAddedToken(vocabulary, id, tokens[id], special));
    } else if (is_padding) {
      tokens[id].clear();
    }
    if (is(kUnknownToken) && !is_padding && !vocabulary.unknown_id) vocabulary.unknown_id = id;
  }
  while (!tokens.empty() && tokens.back().empty()) tokens.pop_back();
  if (tokens.empty()) RefuseVocabulary("tokens", "is missing or empty");
}

// A file converted without a tokenizer.model gives every token one score. SentencePiece numbers
// its tokens from the best score down, except that runs of spaces come last.
std::vector<double> ScoresOrTheirOrder(const GgufVocabulary& vocabulary,
                                       const std::vector<std::string>& tokens) {
  std::vector<double> scores = vocabulary.scores;
  if (scores.size() != vocabulary.token_types.size() ||
      std::any_of(scores.begin(), scores.end(), [](double score) { return std::isnan(score); })) {
    RefuseVocabulary("scores", "must have a number for each token");
  }
  if (std::count(scores.begin(), scores.end(), scores[0]) != std::ssize(scores)) return scores;
  for (size_t id = 0; id < tokens.size(); ++id) {
    std::string_view rest = tokens[id];
    while (rest.starts_with(kSentencePieceSpace)) rest.remove_prefix(kSentencePieceSpaceBytes);
    scores[id] = rest.empty() ? std::numeric_limits<double>::lowest() : -static_cast<double>(id);
  }
  return scores;
}

// SentencePiece joins whichever neighbours make the token of the best score. So every way to cut a
// token in two is a merge. Ties go to the longer left part, as a scan from the left would have it.
std::vector<BpeSpec::Merge> MergesFromScores(const GgufVocabulary& vocabulary,
                                             const std::vector<std::string>& tokens) {
  constexpr size_t kMaxPieceBytes = 512;        // Bounds the work, which is quadratic in it.
  constexpr size_t kMaxMergeBytes = 256 << 20;  // Each merge holds a copy of its token.
  size_t merge_bytes = 0;
  const std::vector<double> scores = ScoresOrTheirOrder(vocabulary, tokens);
  const SpellingIndex index(tokens);
  std::vector<std::tuple<double, size_t, size_t, size_t>> cuts;  // Score, both sizes, and the id.
  for (size_t id = 0; id < tokens.size(); ++id) {
    const std::string_view token = tokens[id];
    if (vocabulary.token_types[id] != int{kNormalToken}) continue;
    if (token.size() > kMaxPieceBytes) {
      RefuseVocabulary("tokens", "has more than 512 bytes in token " + std::to_string(id));
    }
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (index.Find(token.substr(0, cut)) != kNoToken &&
          index.Find(token.substr(cut)) != kNoToken) {
        cuts.emplace_back(scores[id], cut, token.size() - cut, id);
        merge_bytes += sizeof(BpeSpec::Merge) + token.size();
      }
    }
    if (merge_bytes > kMaxMergeBytes) RefuseVocabulary("tokens", "makes over 256 MiB of merges");
  }
  std::sort(cuts.rbegin(), cuts.rend());
  std::vector<BpeSpec::Merge> merges;
  merges.reserve(cuts.size());
  for (const auto& [score, left, right, id] : cuts) merges.push_back({tokens[id], left});
  return merges;
}

void DescribeSentencePiece(const GgufVocabulary& vocabulary, TokenizerSpec& spec) {
  spec.bpe.merges = MergesFromScores(vocabulary, spec.bpe.tokens);
  spec.bpe.byte_fallback = spec.bpe.fuse_unknown = true;
  if (vocabulary.unknown_id < std::ssize(spec.bpe.tokens)) {
    spec.bpe.unknown_id = vocabulary.unknown_id;
  }
  spec.normalizer.emplace_back(ReplaceRule{{" "}, kSentencePieceSpace});
  // Mistral's vocabularies with control tokens put a space before the text, not after each token.
  const bool only_at_start =
      std::any_of(spec.added_tokens.begin(), spec.added_tokens.end(),
                  [](const AddedToken& token) { return token.content == "[INST]"; });
  if (vocabulary.add_space_prefix) {
    spec.pre_tokenizer.emplace_back(PrefixRule{.prefix = kSentencePieceSpace,
                                               .unless_present = only_at_start,
                                               .first_piece_only = only_at_start});
  }
  spec.decoder = {.byte_fallback = true,
                  .space_mark = kSentencePieceSpace,
                  .strip_leading_space = vocabulary.add_space_prefix};
}

void DescribeByteLevel(std::vector<std::string> merges, const NamedSplitting& splitting,
                       TokenizerSpec& spec) {
  if (merges.empty()) RefuseVocabulary("merges", "is missing or empty");
  spec.bpe.merges.reserve(merges.size());
  for (std::string& merge : merges) {
    const size_t space = merge.find(' ', 1);
    if (space == std::string::npos) RefuseVocabulary("merges", "holds one that is not a pair");
    merge.erase(space, 1);
    spec.bpe.merges.push_back({std::move(merge), space});
  }
  spec.bpe.byte_level = spec.decoder.byte_level = true;
  spec.bpe.ignore_merges = splitting.ignores_merges;
  if (splitting.composes) spec.normalizer.emplace_back(UnicodeFormRule{});
  if (splitting.isolates_digits) spec.pre_tokenizer.emplace_back(SplitRule{{R"(\p{N})", true}});
  spec.pre_tokenizer.emplace_back(SplitRule{{splitting.pattern, true}});
}

}  // namespace

bool SpellsEndOfTurn(std::string_view token) {
  return std::find(std::begin(kTurnEndings), std::end(kTurnEndings), token) !=
         std::end(kTurnEndings);
}

TokenizerSpec MakeGgufTokenizerSpec(GgufVocabulary vocabulary) {
  if (vocabulary.model != "llama" && vocabulary.model != "gpt2") {
    RefuseVocabulary("model", "is \"" + vocabulary.model +
                                  "\", which is not supported (supported: llama, gpt2)");
  }
  CheckedTokenId(std::ssize(vocabulary.tokens));
  TokenizerSpec spec{.bos_id = vocabulary.bos_id, .eos_id = vocabulary.eos_id};
  if (vocabulary.model == "gpt2") RespellUnknownToken(vocabulary);
  SortOutTokens(vocabulary, spec);
  bool adds_bos = true;
  if (vocabulary.model == "llama") {
    DescribeSentencePiece(vocabulary, spec);
  } else {
    const NamedSplitting& splitting = FindSplitting(vocabulary.pre);
    DescribeByteLevel(std::move(vocabulary.merges), splitting, spec);
    adds_bos = splitting.adds_bos;
  }
  if (spec.bos_id && vocabulary.add_bos.value_or(adds_bos)) spec.leading_ids = {*spec.bos_id};
  if (spec.eos_id && vocabulary.add_eos) spec.trailing_ids = {*spec.eos_id};
  return spec;
}

}  // namespace nibble
