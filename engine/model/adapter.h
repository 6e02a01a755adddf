// A LoRA adapter as plain values, and the places in a program where one applies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/model/program.h"

namespace nibble {

// A linear layer of the checkpoint. The program runs a fused one (Phi-3's qkv_proj) as several
// operations, which follow each other, read one value, and share the site's A.
struct LoraSite {
  struct Part {
    int op;         // An index into Program::ops, of a LinearOp.
    int first_row;  // Of the site's rows.
    int rows;
  };

  std::string name;
  int rows = 0;  // Outputs.
  int cols = 0;  // Inputs.
  std::vector<Part> parts;
};

// In the program's order.
inline std::vector<LoraSite> LoraSites(const Program& program) {
  std::vector<LoraSite> sites;
  for (int op = 0; op < std::ssize(program.ops); ++op) {
    const auto* linear = std::get_if<LinearOp>(&program.ops[op]);
    if (linear == nullptr) continue;
    if (sites.empty() || sites.back().name != linear->site) {
      sites.push_back({.name = linear->site, .cols = linear->weights->cols()});
    }
    LoraSite& site = sites.back();
    site.parts.push_back({op, site.rows, linear->weights->rows()});
    site.rows += linear->weights->rows();
  }
  return sites;
}

// Adds scale * B * (A * in) to its site's output. Rows and columns are in the order of the
// program's values, whatever order the site's weights are stored in.
struct LoraPair {
  int rank = 0;  // 0 leaves the site alone.
  float scale = 1;
  size_t a = 0;  // Where A, [rank][cols], starts in Adapter::values.
  size_t b = 0;  // Where B, [rows][rank], starts.
};

struct Adapter {
  std::vector<LoraPair> pairs;  // One for each of LoraSites.
  std::vector<float> values;    // Every A and B, without gaps.
};

// An adapter of zeros with these ranks and scales. Each site's A is followed by its B.
inline Adapter LayOutAdapter(std::span<const LoraSite> sites, std::vector<LoraPair> pairs) {
  size_t size = 0;
  for (size_t i = 0; i < sites.size(); ++i) {
    LoraPair& pair = pairs[i];
    pair.a = size;
    pair.b = pair.a + static_cast<size_t>(pair.rank) * sites[i].cols;
    size = pair.b + static_cast<size_t>(pair.rank) * sites[i].rows;
  }
  return {std::move(pairs), std::vector<float>(size)};
}

inline int LargestRank(const Adapter& adapter) {
  int rank = 0;
  for (const LoraPair& pair : adapter.pairs) rank = std::max(rank, pair.rank);
  return rank;
}

}  // namespace nibble
