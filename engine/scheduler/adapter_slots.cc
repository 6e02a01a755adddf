#include "engine/scheduler/adapter_slots.h"

#include <utility>

namespace nibble {

void AdapterSlots::BeginAdmission() {
  for (Slot& slot : slots_) slot.closed_for.reset();
}

std::optional<int> AdapterSlots::Ask(const ServedAdapter& adapter, int64_t arrival) {
  std::optional<int> oldest;
  for (int i = 0; i < std::ssize(slots_); ++i) {
    const Slot& slot = slots_[i];
    if (slot.holds == adapter.digest) {
      if (slot.closed_for && arrival >= slot.arrivals_when_taken) return std::nullopt;
      return i;
    }
    if (slot.num_users == 0 && (!oldest || slot.last_release < slots_[*oldest].last_release)) {
      oldest = i;
    }
  }
  if (!oldest) CloseOneFor(adapter.digest);
  return oldest;
}

// The slot with the fewest users. A closed one stops gaining them, so a later pass chooses another
// only if that is nearer to being free.
void AdapterSlots::CloseOneFor(const AdapterDigest& digest) {
  Slot* emptiest = nullptr;
  for (Slot& slot : slots_) {
    if (slot.closed_for == digest) return;
    if (!slot.closed_for && (!emptiest || slot.num_users < emptiest->num_users)) emptiest = &slot;
  }
  if (emptiest) emptiest->closed_for = digest;
}

void AdapterSlots::Take(int slot, const std::shared_ptr<const ServedAdapter>& adapter,
                        int64_t num_arrivals) {
  Slot& taken = slots_[slot];
  if (taken.holds != adapter->digest) loads_.push_back({slot, adapter});
  taken.holds = adapter->digest;
  if (taken.num_users++ == 0) taken.arrivals_when_taken = num_arrivals;
}

void AdapterSlots::Release(int slot) {
  --slots_[slot].num_users;
  slots_[slot].last_release = ++num_releases_;
}

std::vector<AdapterLoad> AdapterSlots::TakeLoads() { return std::exchange(loads_, {}); }

}  // namespace nibble
