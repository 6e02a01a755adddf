#include "engine/cache/kv_cache.h"

#include <algorithm>
#include <utility>

#include "kernels/attention.h"

namespace nibble {

KvCache::KvCache(const std::vector<int>& windows, int num_pages, int page_size)
    : page_size_(page_size) {
  for (const int window : windows) groups_.push_back({window, PagePool(num_pages)});
}

int KvCache::FirstPageSeen(const Group& group, int position) const {
  return group.window == 0 ? 0 : std::max(0, position - group.window + 1) / page_size_;
}

int KvCache::LongestHit(std::span<const PageKey> keys) const {
  std::vector<int> last_missing(groups_.size(), -1);
  int longest = 0;
  for (int page = 0; page < std::ssize(keys); ++page) {
    bool usable = true;
    for (size_t g = 0; g < groups_.size(); ++g) {
      if (groups_[g].pool.Find(keys[page]) == kNoPage) {
        if (groups_[g].window == 0) return longest;
        last_missing[g] = page;  // A longer hit may yet leave it behind the window.
      }
      usable &= last_missing[g] < FirstPageSeen(groups_[g], (page + 1) * page_size_);
    }
    if (usable) longest = page + 1;
  }
  return longest;
}

bool KvCache::HasRoom(std::span<const PageKey> hit, int num_tokens, int max_chunk,
                      int spare_pages) const {
  const int num_hit = static_cast<int>(hit.size());
  return std::all_of(groups_.begin(), groups_.end(), [&](const Group& group) {
    int needed = PagesFor(num_tokens) - num_hit;
    // A window and a chunk may each begin in mid-page.
    if (group.window > 0) needed = std::min(needed, PagesFor(group.window + max_chunk) + 1);
    for (int page = FirstPageSeen(group, num_hit * page_size_); page < num_hit; ++page) {
      if (group.pool.num_users(group.pool.Find(hit[page])) == 0) ++needed;
    }
    return needed + spare_pages <= group.pool.num_available();
  });
}

PageTables KvCache::Attach(std::span<const PageKey> hit) {
  const int num_hit = static_cast<int>(hit.size());
  PageTables tables{.num_published = num_hit};
  for (Group& group : groups_) {
    std::vector<int32_t>& table = tables.by_group.emplace_back(num_hit, kNoPage);
    for (int page = FirstPageSeen(group, num_hit * page_size_); page < num_hit; ++page) {
      table[page] = group.pool.Find(hit[page]);
      group.pool.Share(table[page]);
    }
  }
  return tables;
}

bool KvCache::Advance(PageTables& tables, int begin, int end) {
  const int length = PagesFor(end);
  bool fits = true;
  for (size_t g = 0; g < groups_.size(); ++g) {
    std::vector<int32_t>& table = tables.by_group[g];
    for (int page = FirstPageSeen(groups_[g], begin) - 1; page >= 0 && table[page] != kNoPage;
         --page) {
      groups_[g].pool.Release(std::exchange(table[page], kNoPage));
    }
    fits &= length - std::ssize(table) <= groups_[g].pool.num_available();
  }
  if (!fits) return false;
  for (size_t g = 0; g < groups_.size(); ++g) {
    std::vector<int32_t>& table = tables.by_group[g];
    while (std::ssize(table) < length) table.push_back(groups_[g].pool.Allocate());
  }
  return true;
}

void KvCache::Publish(PageTables& tables, std::span<const PageKey> keys) {
  for (; tables.num_published < std::ssize(keys); ++tables.num_published) {
    for (size_t g = 0; g < groups_.size(); ++g) {
      const int32_t page = tables.by_group[g][tables.num_published];
      if (page != kNoPage) groups_[g].pool.Publish(page, keys[tables.num_published]);
    }
  }
}

void KvCache::Withdraw(PageTables& tables) {
  for (size_t g = 0; g < tables.by_group.size(); ++g) {
    for (const int32_t page : tables.by_group[g]) {
      if (page != kNoPage) groups_[g].pool.Withdraw(page);
    }
    tables.num_published = static_cast<int>(tables.by_group[g].size());
  }
}

void KvCache::Release(PageTables& tables) {
  for (size_t g = 0; g < tables.by_group.size(); ++g) {
    // Last page first, so that eviction shortens a prefix instead of cutting off its start.
    const std::vector<int32_t>& table = tables.by_group[g];
    for (auto page = table.rbegin(); page != table.rend() && *page != kNoPage; ++page) {
      groups_[g].pool.Release(*page);
    }
  }
  tables = {};
}

double KvCache::usage() const {
  double usage = 0;
  for (const Group& group : groups_) {
    usage = std::max(usage, static_cast<double>(group.pool.num_in_use()) / group.pool.num_pages());
  }
  return usage;
}

}  // namespace nibble
