// Finds added tokens in a text by their spelling: the leftmost first, and the longest there.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/byte_range.h"
#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/spec.h"

namespace nibble {

class AddedTokenFinder {
 public:
  // An added token, or a stretch of ordinary text.
  struct Segment {
    ByteRange range;
    std::optional<int32_t> id;
  };

  // Looks for the tokens whose `normalized` flag is as given; if true, in text that `normalizer`
  // has rewritten.
  AddedTokenFinder(const std::vector<AddedToken>& tokens, bool normalized,
                   const Normalizer& normalizer);

  // Cuts `text` into segments. No special token is found that overlaps one of `plain_ranges`,
  // which ascend.
  std::vector<Segment> Cut(std::string_view text, std::span<const ByteRange> plain_ranges) const;

 private:
  struct Entry {
    AddedToken token;
    std::string spelling;
    ByteRange content;  // The spelling less any prefix that normalizing gave it.
  };

  const Entry* LongestAt(std::string_view text, size_t position,
                         std::span<const ByteRange> plain_ranges) const;

  std::vector<Entry> entries_;  // Sorted by spelling.
  std::bitset<256> first_bytes_;
};

// Those of the ascending `ranges` that share a byte with `part`.
std::span<const ByteRange> RangesOverlapping(std::span<const ByteRange> ranges, ByteRange part);

}  // namespace nibble
