// Deterministic automata over characters, for text that must meet several rules at once.
#pragma once

#include <map>
#include <vector>

#include "engine/text/grammar/regex.h"

namespace nibble::grammar {

struct CharState {
  struct Edge {
    CharRange range;
    int next = 0;
  };

  bool accepts = false;
  std::vector<Edge> edges;  // Ascending.
};

using CharDfa = std::vector<CharState>;  // It starts in the first state.

// The automaton of all the states that can be reached from `start`. `visit(state, add)` calls
// `add(range, next_state)` for each edge, in ascending order, and returns whether it accepts.
template <typename State, typename Visit>
CharDfa Explore(const State& start, Budget& budget, const Visit& visit) {
  std::map<State, int> numbers = {{start, 0}};
  std::vector<State> states = {start};
  CharDfa dfa;
  while (dfa.size() < states.size()) {
    std::vector<CharState::Edge>& edges = dfa.emplace_back().edges;
    const auto add = [&](CharRange range, const State& next) {
      const auto [entry, is_new] = numbers.try_emplace(next, static_cast<int>(states.size()));
      budget.Spend(is_new ? 24 : 3);
      if (is_new) states.push_back(next);
      if (!edges.empty() && edges.back().next == entry->second &&
          edges.back().range.last + 1 == range.first) {
        edges.back().range.last = range.last;
      } else {
        edges.push_back({range, entry->second});
      }
    };
    const State state = states[dfa.size() - 1];
    dfa.back().accepts = visit(state, add);
  }
  return dfa;
}

CharDfa Determinize(const Regex& regex, Budget& budget);
CharDfa Intersect(const CharDfa& first, const CharDfa& second, Budget& budget);

}  // namespace nibble::grammar
