// Which pages hold which sequence's keys and values, in every cache group. The memory itself is the
// back end's.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/cache/page_pool.h"
#include "engine/cache/prefix_keys.h"

namespace nibble {

// One sequence's pages. The tables have one length, and kNoPage for pages behind their window.
struct PageTables {
  std::vector<std::vector<int32_t>> by_group;
  int num_published = 0;  // Leading pages that the prefix index has been offered.
};

class KvCache {
 public:
  struct Group {
    int window;  // 0: none.
    PagePool pool;
  };

  KvCache(const std::vector<int>& windows, int num_pages, int page_size);

  // The most leading pages of `keys` that a sequence can skip: every group has those of them that
  // the next token sees.
  int LongestHit(std::span<const PageKey> keys) const;
  // Whether a sequence could start from `hit` and reach `num_tokens` in chunks of `max_chunk`,
  // leaving `spare_pages` available.
  bool HasRoom(std::span<const PageKey> hit, int num_tokens, int max_chunk, int spare_pages) const;
  // Starts a sequence from a hit.
  PageTables Attach(std::span<const PageKey> hit);

  // Prepares for computing positions [begin, end): releases the pages that they cannot see and adds
  // those that they fill. Adds none and returns false when too few are available.
  bool Advance(PageTables& tables, int begin, int end);
  // Offers the leading pages, one for each of `keys`, for reuse.
  void Publish(PageTables& tables, std::span<const PageKey> keys);
  // Takes all of the sequence's pages out of the prefix index, for good.
  void Withdraw(PageTables& tables);
  void Release(PageTables& tables);

  int PagesFor(int num_tokens) const { return (num_tokens + page_size_ - 1) / page_size_; }
  double usage() const;  // Of the fullest group, from 0 to 1.
  const std::vector<Group>& groups() const { return groups_; }

 private:
  int FirstPageSeen(const Group& group, int position) const;

  int page_size_;
  std::vector<Group> groups_;
};

}  // namespace nibble
