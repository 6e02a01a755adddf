#include "engine/text/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/tokenizer/added_tokens.h"
#include "engine/text/tokenizer/bpe.h"
#include "engine/text/tokenizer/byte_alphabet.h"
#include "engine/text/tokenizer/detokenizer.h"
#include "engine/text/tokenizer/json_spec.h"
#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/pre_tokenizer.h"
#include "engine/text/tokenizer/spec.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

std::string DecodeSpelling(const DecoderSpec& decoder, std::string_view spelling) {
  if (decoder.byte_level) {
    std::optional<std::string> bytes = ParseByteLevelSpelling(spelling);
    return bytes ? std::move(*bytes) : std::string(spelling);
  }
  if (const auto byte = ParseFallbackSpelling(spelling); byte && decoder.byte_fallback) {
    return {static_cast<char>(*byte)};
  }
  std::string bytes;
  while (!decoder.space_mark.empty()) {
    const size_t mark = spelling.find(decoder.space_mark);
    if (mark == std::string_view::npos) break;
    bytes.append(spelling.substr(0, mark)).push_back(' ');
    spelling.remove_prefix(mark + decoder.space_mark.size());
  }
  return bytes.append(spelling);
}

std::vector<std::string> DecodeVocabulary(const TokenizerSpec& spec, const Normalizer& normalizer) {
  std::vector<std::string> bytes;
  bytes.reserve(spec.bpe.tokens.size() + spec.added_tokens.size());
  for (const std::string& spelling : spec.bpe.tokens) {
    bytes.push_back(DecodeSpelling(spec.decoder, spelling));
  }
  for (const AddedToken& token : spec.added_tokens) {
    bytes.resize(std::max<size_t>(bytes.size(), token.id + 1));
    bytes[token.id] = DecodeSpelling(
        spec.decoder, token.normalized ? normalizer.Apply(token.content) : token.content);
  }
  return bytes;
}

std::vector<bool> MarkSpecialTokens(const std::vector<AddedToken>& tokens, size_t vocab_size) {
  std::vector<bool> is_special(vocab_size);
  for (const AddedToken& token : tokens) is_special[token.id] = token.special;
  return is_special;
}

std::vector<int32_t> CheckedAddedIds(std::vector<int32_t> ids, size_t vocab_size) {
  for (const int32_t id : ids) {
    if (static_cast<size_t>(id) < vocab_size) continue;
    throw Error(ErrorKind::kBadModel, "the post-processor adds the token " + std::to_string(id) +
                                          ", which is not in the vocabulary");
  }
  return ids;
}

std::string_view PartOf(std::string_view text, ByteRange range) {
  return text.substr(range.begin, range.end - range.begin);
}

// What lies of `ranges` within `part`, counted from the start of `part`.
std::vector<ByteRange> ClipRanges(std::span<const ByteRange> ranges, ByteRange part) {
  std::vector<ByteRange> clipped;
  for (const ByteRange range : RangesOverlapping(ranges, part)) {
    clipped.push_back({std::max(range.begin, part.begin) - part.begin,
                       std::min(range.end, part.end) - part.begin});
  }
  return clipped;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(TokenizerSpec spec)
      : normalizer(spec.normalizer),
        token_bytes(DecodeVocabulary(spec, normalizer)),
        is_special(MarkSpecialTokens(spec.added_tokens, token_bytes.size())),
        raw_tokens(spec.added_tokens, /*normalized=*/false, normalizer),
        normalized_tokens(spec.added_tokens, /*normalized=*/true, normalizer),
        pre_tokenizer(spec.pre_tokenizer),
        bpe(std::move(spec.bpe), is_special),
        leading_ids(CheckedAddedIds(std::move(spec.leading_ids), token_bytes.size())),
        trailing_ids(CheckedAddedIds(std::move(spec.trailing_ids), token_bytes.size())),
        bos_id(spec.bos_id),
        eos_id(spec.eos_id),
        strips_leading_space(spec.decoder.strip_leading_space) {}

  void Encode(std::string_view text, std::span<const ByteRange> plain_ranges,
              std::vector<int32_t>& ids) const;

  Normalizer normalizer;
  std::vector<std::string> token_bytes;
  std::vector<bool> is_special;
  AddedTokenFinder raw_tokens;
  AddedTokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  std::vector<int32_t> leading_ids;
  std::vector<int32_t> trailing_ids;
  std::optional<int32_t> bos_id;
  std::optional<int32_t> eos_id;
  bool strips_leading_space;
};

void Tokenizer::Parts::Encode(std::string_view text, std::span<const ByteRange> plain_ranges,
                              std::vector<int32_t>& ids) const {
  if (const size_t valid = ValidUtf8Size(text); valid < text.size()) {
    throw Error(ErrorKind::kInvalidArgument,
                "the text is not valid UTF-8 at byte " + std::to_string(valid));
  }
  Bpe::Scratch scratch;
  const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    bpe.Encode(word, scratch, ids);
  };
  for (const AddedTokenFinder::Segment& outer : raw_tokens.Cut(text, plain_ranges)) {
    if (outer.id) {
      ids.push_back(*outer.id);
      continue;
    }
    std::vector<ByteRange> ranges = ClipRanges(plain_ranges, outer.range);
    const std::string normal = normalizer.Apply(PartOf(text, outer.range), ranges);
    for (const AddedTokenFinder::Segment& inner : normalized_tokens.Cut(normal, ranges)) {
      if (inner.id) {
        ids.push_back(*inner.id);
      } else {
        const bool is_first = outer.range.begin == 0 && inner.range.begin == 0;
        pre_tokenizer.Split(PartOf(normal, inner.range), is_first, encode_word);
      }
    }
  }
}

Tokenizer Tokenizer::FromFolder(const std::filesystem::path& folder) {
  TokenizerSpec spec = ReadTokenizerSpec(folder);
  try {
    return Tokenizer(std::move(spec));
  } catch (const Error& error) {
    throw Error(error.kind(), (folder / "tokenizer.json").string() + ": " + error.what());
  }
}

Tokenizer::Tokenizer(TokenizerSpec spec) : parts_(std::make_unique<Parts>(std::move(spec))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::Encode(std::string_view text, bool add_special_tokens) const {
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = parts_->leading_ids;
  parts_->Encode(text, {}, ids);
  if (add_special_tokens) {
    ids.insert(ids.end(), parts_->trailing_ids.begin(), parts_->trailing_ids.end());
  }
  return ids;
}

std::vector<int32_t> Tokenizer::EncodeChat(std::string_view text,
                                           std::span<const ByteRange> message_ranges) const {
  std::vector<int32_t> ids;
  parts_->Encode(text, message_ranges, ids);
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.Push(id);
  return text += detokenizer.Flush();
}

std::string_view Tokenizer::TokenBytes(int32_t id) const {
  if (id < 0 || id >= vocab_size()) return {};
  return parts_->token_bytes[id];
}

bool Tokenizer::IsSpecial(int32_t id) const {
  return id >= 0 && id < vocab_size() && parts_->is_special[id];
}

int32_t Tokenizer::vocab_size() const { return static_cast<int32_t>(parts_->token_bytes.size()); }
std::optional<int32_t> Tokenizer::bos_id() const { return parts_->bos_id; }
std::optional<int32_t> Tokenizer::eos_id() const { return parts_->eos_id; }
bool Tokenizer::strips_leading_space() const { return parts_->strips_leading_space; }

}  // namespace nibble
