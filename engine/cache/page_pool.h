// The bookkeeping for one cache group's pages. A page is free, in use by one or more sequences, or
// evictable: unused, but still findable by its key. Every operation takes constant time.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/cache/prefix_keys.h"

namespace nibble {

class PagePool {
 public:
  explicit PagePool(int num_pages);
  PagePool(PagePool&&) = default;

  // Takes a free page, or else evicts the one that has been unused longest. One must be available.
  int32_t Allocate();
  // Adds a user to a page that Find gave.
  void Share(int32_t page);
  void Release(int32_t page);

  // Makes a full page findable, unless another page already has that key.
  void Publish(int32_t page, const PageKey& key);
  // Undoes Publish, for a page that is in use.
  void Withdraw(int32_t page);
  int32_t Find(const PageKey& key) const;  // kNoPage when there is none.

  int num_users(int32_t page) const { return pages_[page].num_users; }
  int num_pages() const { return static_cast<int>(pages_.size()); }
  int num_free() const { return static_cast<int>(free_.size()); }
  int num_evictable() const { return static_cast<int>(evictable_.size()); }
  int num_in_use() const { return num_in_use_; }
  int num_available() const { return num_free() + num_evictable(); }

 private:
  struct Page {
    int num_users = 0;
    std::optional<PageKey> key;
    std::list<int32_t>::iterator place;  // In evictable_, while it is there.
  };

  std::vector<Page> pages_;
  std::vector<int32_t> free_;     // A stack, so that memory never needed is never touched.
  std::list<int32_t> evictable_;  // Unused longest first.
  std::unordered_map<PageKey, int32_t, PageKeyHash> index_;
  int num_in_use_ = 0;
};

}  // namespace nibble
