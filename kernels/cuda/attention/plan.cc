// The host's part of attention: checking a shape, and cutting prefill into tiles.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

void CheckAttentionShape(const AttentionShape& shape) {
  const int dim = shape.head_dim;
  if (dim != 64 && dim != 96 && dim != 128 && dim != 256) {
    throw std::invalid_argument("GPU attention needs a head size of 64, 96, 128 or 256, not " +
                                std::to_string(dim));
  }
  if (shape.num_heads < 1 || shape.num_kv_heads < 1 || shape.num_heads % shape.num_kv_heads != 0) {
    throw std::invalid_argument("GPU attention cannot share " + std::to_string(shape.num_kv_heads) +
                                " KV heads evenly among " + std::to_string(shape.num_heads));
  }
  if (!std::isnormal(shape.scale) || shape.scale < 0) {
    throw std::invalid_argument("GPU attention needs a positive scale, not " +
                                std::to_string(shape.scale));
  }
}

std::vector<PrefillTile> PlanPrefill(const AttentionShape& shape,
                                     std::span<const AttentionChunk> chunks) {
  const int group = shape.num_heads / shape.num_kv_heads;
  std::vector<PrefillTile> tiles;
  for (const AttentionChunk& chunk : chunks) {
    for (int first = 0; first < chunk.num_rows * group; first += PrefillTile::kQueries) {
      tiles.push_back({chunk, first});
    }
  }
  const auto keys_seen = [&](const PrefillTile& tile) {
    const int later_rows = tile.chunk.num_rows - tile.first_query / group;
    return tile.chunk.num_keys - (shape.causal ? later_rows : 0);
  };
  std::stable_sort(tiles.begin(), tiles.end(), [&](const PrefillTile& a, const PrefillTile& b) {
    return keys_seen(a) > keys_seen(b);
  });
  return tiles;
}

}  // namespace nibble::cuda
