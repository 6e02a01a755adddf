// Attention of a few queries over one segment of keys. A key that a query does not see gets a
// weight of exactly 0, which changes no sum, so a query's result is the same in any tile.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace nibble::cpu {
namespace {

static_assert(kPageSize == kPanelRows, "a page's keys are multiplied as a panel's rows are");

// Few queries leave registers for two panels: two pages of keys, or 32 columns of values.
template <int kQueries>
constexpr int kPanelsPerTile = 2 * kQueries <= kFloatTilePanels ? 2 : 1;

// The part of a segment that a tile of queries sees. Keys count from the start of pages[0].
struct TileKeys {
  const uint16_t* const* pages;
  int num_pages;
  int origin;  // The position of key 0.
  int begin;
  int end;
  int head_dim;

  // Pages past the last repeat it, so a tile or a prefetch may run over.
  const uint16_t* KeysOf(int page) const { return pages[Min(page, num_pages - 1)]; }
  const uint16_t* ValuesOf(int page) const { return KeysOf(page) + head_dim * kPageSize; }
};

// A row of a tile's queries, scores or weights. The extra page takes a tile's overrun.
using TileRow = float[kSegmentKeys + kPageSize];
static_assert(kMaxHeadDim <= kSegmentKeys);

// sums[q][panel] += factors[q][index] * (16 fp16 values at panels[panel] + offset)
template <int kQueries, int kPanels>
NIBBLE_INLINE void AddOuterProduct(const TileRow* factors, size_t index,
                                   const uint16_t* const (&panels)[kPanels], size_t offset,
                                   F32 (&sums)[kQueries][kPanels * kPanelVectors]) {
  NIBBLE_UNROLL
  for (int v = 0; v < kPanels * kPanelVectors; ++v) {
    const F32 values = LoadF16(panels[v / kPanelVectors] + offset + v % kPanelVectors * kLanes);
    NIBBLE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      sums[q][v] = MulAdd(values, Splat(factors[q][index]), sums[q][v]);
    }
  }
}

template <int kQueries>
void ScoreKeys(const TileKeys& keys, const TileRow* queries, TileRow* scores) {
  constexpr int kPanels = kPanelsPerTile<kQueries>;
  for (int page = 0; page < keys.num_pages; page += kPanels) {
    const uint16_t* panels[kPanels];
    const uint16_t* upcoming[kPanels];
    NIBBLE_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const int next = page + kPanels + p;
      panels[p] = keys.KeysOf(page + p);
      upcoming[p] = next < keys.num_pages ? keys.KeysOf(next) : keys.ValuesOf(p);
    }
    F32 sums[kQueries][kPanels * kPanelVectors] = {};
    // Two dimensions of a page's keys are one cache line.
    for (size_t dim = 0; dim < static_cast<size_t>(keys.head_dim); dim += 2) {
      NIBBLE_UNROLL
      for (int p = 0; p < kPanels; ++p) __builtin_prefetch(upcoming[p] + dim * kPageSize);
      AddOuterProduct(queries, dim, panels, dim * kPageSize, sums);
      AddOuterProduct(queries, dim + 1, panels, (dim + 1) * kPageSize, sums);
    }
    NIBBLE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      NIBBLE_UNROLL
      for (int v = 0; v < kPanels * kPanelVectors; ++v) {
        Store(sums[q][v], scores[q] + page * kPageSize + v * kLanes);
      }
    }
  }
}

// Turns a query's scores into weights.
inline void Softmax(const TileKeys& keys, const AttentionQuery& query, float* scores,
                    PartialAttention& out) {
  const int count = keys.num_pages * kPageSize;
  if (query.slope != 0) {
    for (int i = 0; i < count; i += kLanes) {
      const F32 distances = ToFloat(LaneIndices() + (keys.origin + i - query.position));
      Store(MulAdd(distances, Splat(query.slope * kLog2E), Load(scores + i)), scores + i);
    }
  }
  const int begin = Min(query.keys_begin - keys.origin, count);
  for (int i = 0; i < begin; ++i) scores[i] = -kInfinity;
  for (int i = Max(query.keys_end - keys.origin, 0); i < count; ++i) scores[i] = -kInfinity;

  // A finite start, lest a query that sees nothing here subtract infinity from itself.
  F32 maxima = Splat(-__FLT_MAX__);
  for (int i = 0; i < count; i += 2 * kLanes) {
    maxima = Max(Max(Load(scores + i), Load(scores + i + kLanes)), maxima);
  }
  const float largest = MaxOfLanes(maxima);
  F32 sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 weights = Exp2(Load(scores + i) - largest);
    Store(weights, scores + i);
    sums += weights;
  }
  out.largest = largest;
  out.sum = SumOfLanes(sums);
}

// Reads no value outside [begin, end): the rest of those pages may hold anything.
template <int kQueries>
void SumValues(const TileKeys& keys, const TileRow* weights, PartialAttention* out) {
  constexpr int kPanels = kPanelsPerTile<kQueries>;
  const size_t head_dim = keys.head_dim;
  for (size_t dim = 0; dim < head_dim; dim += kPanels * kPanelRows) {
    F32 sums[kQueries][kPanels * kPanelVectors] = {};
    for (int page = 0; page < keys.num_pages; ++page) {
      const uint16_t* panels[kPanels];
      NIBBLE_UNROLL
      for (int p = 0; p < kPanels; ++p) panels[p] = keys.ValuesOf(page) + dim + p * kPanelRows;
      const uint16_t* upcoming = keys.ValuesOf(page + 2) + dim;
      const size_t end = Min((page + 1) * kPageSize, keys.end);
      size_t key = Max(page * kPageSize, keys.begin);
      for (size_t offset = key % kPageSize * head_dim; key < end; ++key, offset += head_dim) {
        __builtin_prefetch(upcoming + offset);
        AddOuterProduct(weights, key, panels, offset, sums);
      }
    }
    NIBBLE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      NIBBLE_UNROLL
      for (int v = 0; v < kPanels * kPanelVectors; ++v) {
        Store(sums[q][v], out[q].values + dim + v * kLanes);
      }
    }
  }
}

template <int kQueries>
[[gnu::noinline]] void AttendTile(const KeySegment& segment, const AttentionQuery* queries,
                                  PartialAttention* out) {
  const int begin = Max(segment.begin, queries[0].keys_begin);
  const int end = Min(segment.end, queries[kQueries - 1].keys_end);
  if (begin >= end) {
    for (int q = 0; q < kQueries; ++q) out[q].sum = 0;
    return;
  }
  const int origin = begin / kPageSize * kPageSize;
  const TileKeys keys = {.pages = segment.pages + (begin / kPageSize - segment.begin / kPageSize),
                         .num_pages = (end - origin + kPageSize - 1) / kPageSize,
                         .origin = origin,
                         .begin = begin - origin,
                         .end = end - origin,
                         .head_dim = segment.head_dim};

  alignas(kCacheLine) TileRow scaled[kQueries];
  for (int q = 0; q < kQueries; ++q) {
    for (int i = 0; i < keys.head_dim; i += kLanes) {
      Store(Load(queries[q].values + i) * (segment.scale * kLog2E), scaled[q] + i);
    }
  }
  alignas(kCacheLine) TileRow scores[kQueries];
  ScoreKeys<kQueries>(keys, scaled, scores);
  for (int q = 0; q < kQueries; ++q) Softmax(keys, queries[q], scores[q], out[q]);
  SumValues<kQueries>(keys, scores, out);
}

inline void Attend(const KeySegment& segment, const AttentionQuery* queries, int num_queries,
                   PartialAttention* out) {
  ForEachTile<kFloatTilePanels>(0, num_queries, [&]<int kQueries>(int first, Count<kQueries>) {
    AttendTile<kQueries>(segment, queries + first, out + first);
  });
}

inline void Merge(const PartialAttention& next, int head_dim, PartialAttention& total) {
  if (next.sum == 0) return;
  if (total.sum == 0) {
    std::memcpy(&total, &next, offsetof(PartialAttention, values) + head_dim * sizeof(float));
    return;
  }
  const float largest = next.largest > total.largest ? next.largest : total.largest;
  const F32 old_share = Exp2(Splat(total.largest - largest));
  const F32 new_share = Exp2(Splat(next.largest - largest));
  total.largest = largest;
  total.sum = total.sum * old_share[0] + next.sum * new_share[0];
  for (int i = 0; i < head_dim; i += kLanes) {
    Store(MulAdd(Load(total.values + i), old_share, Load(next.values + i) * new_share),
          total.values + i);
  }
}

inline void ToF16(const float* in, int count, uint16_t* out) {
  constexpr float kLargestF16 = 65504;
  for (int i = 0; i < count; i += kLanes) {
    StoreF16(Min(Splat(kLargestF16), Max(Splat(-kLargestF16), Load(in + i))), out + i);
  }
}

}  // namespace
}  // namespace nibble::cpu
