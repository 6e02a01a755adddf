// Paged attention on the GPU, as kernels/attention.h defines it: one launch for chunks of a few
// rows (decode) and one for the others (prefill). Each writes the rows of its own chunks alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cuda/activations.h"
#include "kernels/cuda/attention/kv_cache.h"
#include "kernels/cuda/runtime.h"
#include "kernels/dtype.h"

namespace nibble::cuda {

// Either launch is right for any chunk. Decode is the faster up to about this many rows.
constexpr int kMaxDecodeRows = 8;

// One layer's operands, all in device memory. Of these the preceding kernel may write only the
// queries and, for each chunk, the keys and values of that chunk's own rows.
struct AttentionParams {
  AttentionShape shape;
  DType dtype = DType::kF16;             // Of queries and output: kF16 or kBF16.
  bool fp8_cache = false;                // Otherwise the cache is of that type too.
  const void* queries = nullptr;         // [row][head][dim], aligned to 16 bytes.
  const void* cache = nullptr;           // Laid out as KvCache says.
  const int32_t* page_tables = nullptr;  // Pages of kPageSize tokens.
  const float* alibi_slopes = nullptr;   // [head], or null.
  Activations output;                    // Column head * head_dim + dim.
};

// Throws std::invalid_argument, naming the constraint, unless the kernels serve `shape`.
void CheckAttentionShape(const AttentionShape& shape);

// The workspace is zeroed once, by its owner, and every launch leaves it so. One serves all layers
// and shapes on a stream.
size_t DecodeWorkspaceBytes(const Queue& queue);

// `chunks` is in device memory; those with no rows are padding. The launch does not depend on what
// it holds, so a captured one may be replayed with other chunks. Its blocks wait for each other, so
// two such launches must not run at once, and the device must have queue.num_sms SMs to give.
void DecodeAttention(const Queue& queue, const AttentionParams& params,
                     const AttentionChunk* chunks, int num_chunks, void* workspace);

// A chunk's queries for one KV head are numbered row * group + (head % group), where group is
// num_heads / num_kv_heads. A tile is up to kQueries of them.
struct PrefillTile {
  static constexpr int kQueries = 128;

  AttentionChunk chunk;
  int32_t first_query = 0;
};

// The tiles that cover `chunks`, the costliest first. The plan serves every layer with the same
// head counts, whatever its window.
std::vector<PrefillTile> PlanPrefill(const AttentionShape& shape,
                                     std::span<const AttentionChunk> chunks);

// The longest plan for `num_chunks` chunks that have `num_rows` rows in all.
constexpr int MaxPrefillTiles(const AttentionShape& shape, int num_rows, int num_chunks) {
  return num_rows * (shape.num_heads / shape.num_kv_heads) / PrefillTile::kQueries + num_chunks;
}

// `tiles` is the plan, in device memory.
void PrefillAttention(const Queue& queue, const AttentionParams& params, const PrefillTile* tiles,
                      int num_tiles);

}  // namespace nibble::cuda
