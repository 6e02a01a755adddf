#include "engine/text/grammar/machine.h"

#include <algorithm>
#include <utility>

namespace nibble::grammar {

Machine::Machine(std::vector<State> states, int min_length, Budget& budget)
    : states_(std::move(states)) {
  for (const State& state : states_) num_edges_ += state.edges.size();
  excess_.push_back(ShortestWays());
  while (std::ssize(excess_) <= min_length) {
    budget.Spend(16 + states_.size() + num_edges_ / 4);
    std::vector<int> row(states_.size(), kNoLimit);
    for (size_t i = 0; i < row.size(); ++i) {
      for (const Edge& edge : states_[i].edges) {
        row[i] = std::min(row[i], excess_.back()[edge.next]);
      }
    }
    if (row == excess_.back()) break;
    excess_.push_back(std::move(row));
  }
  for (const std::vector<int>& row : excess_) {
    for (const int excess : row) {
      if (excess != kNoLimit) largest_excess_ = std::max(largest_excess_, excess);
    }
  }
}

std::vector<int> Machine::ShortestWays() const {
  std::vector<std::vector<int>> sources(states_.size());
  std::vector<int> distances(states_.size(), kNoLimit);
  std::vector<int> queue;
  for (int i = 0; i < std::ssize(states_); ++i) {
    for (const Edge& edge : states_[i].edges) sources[edge.next].push_back(i);
    if (!states_[i].accepts) continue;
    distances[i] = 0;
    queue.push_back(i);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int source : sources[queue[i]]) {
      if (distances[source] != kNoLimit) continue;
      distances[source] = distances[queue[i]] + 1;
      queue.push_back(source);
    }
  }
  return distances;
}

bool Machine::CanFinish(int state, Counts length) const {
  const int excess = excess_[std::min<size_t>(length.min, excess_.size() - 1)][state];
  return excess != kNoLimit && (length.max == kNoLimit || excess <= length.max - length.min);
}

Counts Machine::Within(int horizon, Counts length) const {
  if (length.max - length.min > horizon + largest_excess_) length.max = kNoLimit;
  return length.After(std::max(0, length.min - horizon - static_cast<int>(excess_.size())));
}

size_t Machine::bytes() const {
  return states_.size() * (sizeof(State) + excess_.size() * sizeof(int)) +
         num_edges_ * sizeof(Edge);
}

}  // namespace nibble::grammar
