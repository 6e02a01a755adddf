#include "engine/cache/page_pool.h"

#include <numeric>

#include "kernels/attention.h"

namespace nibble {

PagePool::PagePool(int num_pages) : pages_(num_pages), free_(num_pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
  index_.reserve(num_pages);  // No step pays for a rehash.
}

int32_t PagePool::Allocate() {
  int32_t page = kNoPage;
  if (free_.empty()) {
    page = evictable_.front();
    evictable_.pop_front();
    index_.erase(*pages_[page].key);
  } else {
    page = free_.back();
    free_.pop_back();
  }
  pages_[page] = {.num_users = 1};
  ++num_in_use_;
  return page;
}

void PagePool::Share(int32_t page) {
  if (pages_[page].num_users++ > 0) return;
  evictable_.erase(pages_[page].place);
  ++num_in_use_;
}

void PagePool::Release(int32_t page) {
  if (--pages_[page].num_users > 0) return;
  --num_in_use_;
  if (pages_[page].key) {
    pages_[page].place = evictable_.insert(evictable_.end(), page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::Publish(int32_t page, const PageKey& key) {
  if (index_.try_emplace(key, page).second) pages_[page].key = key;
}

void PagePool::Withdraw(int32_t page) {
  if (pages_[page].key) index_.erase(*pages_[page].key);
  pages_[page].key.reset();
}

int32_t PagePool::Find(const PageKey& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? kNoPage : found->second;
}

}  // namespace nibble
