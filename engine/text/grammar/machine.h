// A finite automaton that knows which lengths it can still reach, so that a pattern and a limit on
// length are enforced together without leading a reply into a dead end.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "engine/text/grammar/limits.h"

namespace nibble::grammar {

using TermId = int32_t;
constexpr int kNoLimit = std::numeric_limits<int>::max();

// From `min` to `max` times, or characters.
struct Counts {
  int min = 0;
  int max = kNoLimit;

  // What is left after `done` of them.
  Counts After(int done) const {
    return {min > done ? min - done : 0, max == kNoLimit ? max : max - done};
  }
  auto operator<=>(const Counts&) const = default;
};

class Machine {
 public:
  struct Edge {
    TermId character = 0;
    int next = 0;
  };
  struct State {
    bool accepts = false;
    std::vector<Edge> edges;
  };

  // It starts in state 0, and is never asked for more than `min_length` characters at least.
  Machine(std::vector<State> states, int min_length, Budget& budget);

  const State& state(int index) const { return states_[index]; }
  bool CanFinish(int state, Counts length) const;
  // The smallest counts that act like `length` for the next `horizon` characters.
  Counts Within(int horizon, Counts length) const;
  size_t bytes() const;

 private:
  std::vector<int> ShortestWays() const;

  std::vector<State> states_;
  size_t num_edges_ = 0;
  // [n][state]: by how much the shortest way to finish in n characters or more exceeds n. The last
  // row stands for all later ones.
  std::vector<std::vector<int>> excess_;
  int largest_excess_ = 0;
};

}  // namespace nibble::grammar
