#include "engine/backend/cpu/training/pass_rows.h"

#include <algorithm>
#include <span>
#include <utility>

namespace nibble::cpu {
namespace {

// The row of each of a sequence's positions.
using RowPath = std::vector<int32_t>;

RowPath LongestSharedPrefix(std::span<const int32_t> tokens, const std::vector<RowPath>& paths,
                            const PassRows& rows) {
  const auto holds = [&](int32_t row, int32_t token) { return rows.tokens[row] == token; };
  std::span<const int32_t> longest;
  for (const RowPath& path : paths) {
    const auto end = std::mismatch(path.begin(), path.end(), tokens.begin(), tokens.end(), holds);
    const size_t length = end.first - path.begin();
    if (length > longest.size()) longest = {path.data(), length};
  }
  return {longest.begin(), longest.end()};
}

SequenceRuns RunsOf(const RowPath& path) {
  SequenceRuns runs;
  for (const int32_t row : path) {
    if (runs.empty() || runs.back().end != row) runs.push_back({row, row});
    ++runs.back().end;
  }
  return runs;
}

// Gives rows to the tokens that `path` does not cover yet.
void ExtendPath(std::span<const int32_t> tokens, RowPath& path, PassRows& rows) {
  const int first = static_cast<int>(rows.tokens.size());
  rows.sequences.push_back(RunsOf(path));
  for (size_t position = path.size(); position < tokens.size(); ++position) {
    path.push_back(static_cast<int32_t>(rows.tokens.size()));
    rows.tokens.push_back(tokens[position]);
    rows.positions.push_back(static_cast<int32_t>(position));
  }
  rows.sequences.back().push_back({first, static_cast<int>(rows.tokens.size())});
}

}  // namespace

PassRows ArrangeRows(const TrainingPass& pass, bool causal) {
  PassRows rows;
  std::vector<RowPath> paths;
  size_t next = 0;
  for (size_t length : pass.lengths) {
    const size_t start = std::exchange(next, next + length);
    while (causal && length > 0 && pass.labels[start + length - 1] == kIgnoredLabel) --length;
    const std::span<const int32_t> tokens = std::span(pass.tokens).subspan(start, length);
    RowPath path = causal ? LongestSharedPrefix(tokens, paths, rows) : RowPath();
    if (path.size() < length) ExtendPath(tokens, path, rows);
    for (size_t i = 0; i < length; ++i) {
      if (pass.labels[start + i] == kIgnoredLabel) continue;
      rows.labels.push_back(pass.labels[start + i]);
      rows.label_rows.push_back(path[i]);
    }
    paths.push_back(std::move(path));
  }
  return rows;
}

}  // namespace nibble::cpu
