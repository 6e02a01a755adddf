// Which adapter each of the back end's slots holds, and whose turn it is when they are too few.
//
// A slot is taken while a running sequence uses it, and keeps its adapter afterwards until it is
// the least recently used. A sequence that finds every slot taken closes one to newcomers, so that
// it drains. Those that had arrived when the slot was taken may still join, so they run as one
// batch.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/served_adapter.h"

namespace nibble {

struct AdapterLoad {
  int slot;
  std::shared_ptr<const ServedAdapter> adapter;
};

class AdapterSlots {
 public:
  explicit AdapterSlots(int count) : slots_(count) {}

  // Starts a pass over the waiting sequences, which then ask in the order of their rank.
  void BeginAdmission();
  // The slot in which the sequence with this number of arrival may start now, if any.
  std::optional<int> Ask(const ServedAdapter& adapter, int64_t arrival);

  // `slot` is what Ask gave, and `num_arrivals` counts the sequences that have arrived so far.
  void Take(int slot, const std::shared_ptr<const ServedAdapter>& adapter, int64_t num_arrivals);
  void Release(int slot);

  // What the back end must load before the next step.
  std::vector<AdapterLoad> TakeLoads();

 private:
  struct Slot {
    std::optional<AdapterDigest> holds;
    int num_users = 0;
    int64_t last_release = 0;
    int64_t arrivals_when_taken = 0;
    std::optional<AdapterDigest> closed_for;  // In this pass.
  };

  void CloseOneFor(const AdapterDigest& digest);

  std::vector<Slot> slots_;
  std::vector<AdapterLoad> loads_;
  int64_t num_releases_ = 0;
};

}  // namespace nibble
