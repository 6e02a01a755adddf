// The two look-ups of byte-pair encoding. Both are flat, open-addressed tables: filling node-based
// maps with a large vocabulary would be most of the server's start-up time.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nibble {

inline constexpr int32_t kNoToken = -1;

// From a spelling to its id.
class SpellingIndex {
 public:
  explicit SpellingIndex(std::vector<std::string> spellings)
      : spellings_(std::move(spellings)), slots_(std::bit_ceil(spellings_.size() * 3 / 2 + 1)) {
    for (size_t id = 0; id < spellings_.size(); ++id) {
      if (spellings_[id].empty()) continue;
      const uint32_t hash = Hash(spellings_[id]);
      slots_[Probe(spellings_[id], hash)] = {hash, static_cast<int32_t>(id)};
    }
  }

  // kNoToken if there is none.
  int32_t Find(std::string_view spelling) const {
    return slots_[Probe(spelling, Hash(spelling))].id;
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    int32_t id = kNoToken;
  };

  static uint32_t Hash(std::string_view text) { return std::hash<std::string_view>()(text); }

  // The slot that holds `spelling`, or the free one where it belongs.
  size_t Probe(std::string_view spelling, uint32_t hash) const {
    for (size_t i = hash;; ++i) {
      i &= slots_.size() - 1;
      const Slot& slot = slots_[i];
      if (slot.id == kNoToken || (slot.hash == hash && spellings_[slot.id] == spelling)) return i;
    }
  }

  std::vector<std::string> spellings_;
  std::vector<Slot> slots_;
};

// From two neighbouring tokens to the merge that joins them.
class MergeTable {
 public:
  struct Merge {
    int32_t left = kNoToken;
    int32_t right = kNoToken;
    uint32_t rank = 0;
    int32_t joined = kNoToken;
  };

  explicit MergeTable(size_t capacity) : slots_(std::bit_ceil(capacity * 3 / 2 + 1)) {}

  void Insert(const Merge& merge) { slots_[Probe(merge.left, merge.right)] = merge; }

  // Its `joined` is kNoToken if the two do not merge.
  const Merge& Find(int32_t left, int32_t right) const { return slots_[Probe(left, right)]; }

 private:
  size_t Probe(int32_t left, int32_t right) const {
    // Multiplying by 2^64 over the golden ratio spreads both ids over the upper bits.
    const uint64_t key = static_cast<uint64_t>(left) << 24 ^ static_cast<uint64_t>(right);
    for (size_t i = (key * 0x9E3779B97F4A7C15) >> 40;; ++i) {
      i &= slots_.size() - 1;
      const Merge& slot = slots_[i];
      if (slot.joined == kNoToken || (slot.left == left && slot.right == right)) return i;
    }
  }

  std::vector<Merge> slots_;
};

}  // namespace nibble
