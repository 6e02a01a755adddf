// Attention of some queries over one segment of keys. A key that a query does not see gets a weight
// of exactly 0, which changes no sum, so a query's result is the same in any tile.
//
// A few queries are bound by memory, and read the cache as it is. More are bound by
// multiply-adds, which converting from fp16 would slow by a third, so they share converted strips.
#pragma once

#include "kernels/cpu/simd/fetch.h"

namespace nibble::cpu {
namespace {

constexpr int kPageVectors = kPageSize / kLanes;
// The sums that fit in registers beside their operands.
constexpr int kSumVectors = kFloatTilePanels * kPanelVectors;
// A strip is this many pages of keys, or as many times 16 columns of values. With two vectors or
// more, each broadcast query or weight is used at least twice.
constexpr int kStripPages = kPageVectors == 1 ? 2 : 1;
constexpr int kStripVectors = kStripPages * kPageVectors;
constexpr int kStripCols = kStripVectors * kLanes;
constexpr int kTileQueries = kSumVectors / kStripVectors;
// Without strips. Few models have more heads to a KV head, and each size is compiled anew.
constexpr int kDirectQueries = kTileQueries < 8 ? kTileQueries : 8;

// A query's scaled values, or its scores, which become its weights. The extra page takes a strip's
// overrun, and spreads the rows over the sets of the caches.
using TileRow = float[kSegmentKeys + kPageSize];
static_assert(kMaxHeadDim <= kSegmentKeys);

// Keys, counted from the start of a segment's first page.
struct KeyRange {
  int begin;
  int end;
};

class SegmentView {
 public:
  explicit SegmentView(const KeySegment& segment)
      : num_heads(segment.num_heads),
        head_dim(segment.head_dim),
        origin(segment.begin / kPageSize * kPageSize),
        keys{segment.begin - origin, segment.end - origin},
        num_pages((keys.end + kPageSize - 1) / kPageSize) {
    for (int page = 0; page < num_pages; ++page) {
      halves_[page] = segment.pages[page];
      halves_[num_pages + page] = segment.pages[page] + segment.half_elements;
    }
    for (int i = 0; i < kHalvesAhead; ++i) halves_[2 * num_pages + i] = segment.upcoming[i];
  }

  // The halves of pages in the order of their use: all keys, all values, then the upcoming ones. A
  // strip that runs past the last page of keys reads values, and its scores are ignored.
  const uint16_t* Half(int index, int head = 0) const {
    return halves_[Min(index, 2 * num_pages + kHalvesAhead - 1)] + head * head_dim * kPageSize;
  }

  // What to fetch while a head's part of a half is used, in a loop that takes kHalves halves at a
  // time through all heads.
  template <int kHalves>
  const uint16_t* Ahead(int index, int head) const {
    const int turn = head + kHalvesAhead / kHalves;
    return Half(index + turn / num_heads * kHalves, turn % num_heads);
  }

  // What consecutive queries see between them. Empty if `end` is not above `begin`.
  KeyRange SeenBy(const AttentionQuery* queries, int count) const {
    return {Max(keys.begin, queries[0].keys_begin - origin),
            Min(keys.end, queries[count - 1].keys_end - origin)};
  }

  const int num_heads;
  const int head_dim;
  const int origin;  // The position of key 0.
  const KeyRange keys;
  const int num_pages;

 private:
  const uint16_t* halves_[2 * kSegmentPages + kHalvesAhead];
};

// sums[q][v] += factors[q][index] * load(v)
template <int kQueries, int kVectors, typename LoadVector>
NIBBLE_INLINE void AddOuterProduct(const TileRow* factors, size_t index, LoadVector load,
                                   F32 (&sums)[kQueries][kVectors]) {
  // The shorter side stays in registers while the longer one passes through the last that is free.
  if constexpr (kVectors <= kQueries) {
    F32 values[kVectors];
    NIBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = load(v);
    NIBBLE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      const F32 factor = Splat(factors[q][index]);
      NIBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[q][v] = MulAdd(values[v], factor, sums[q][v]);
    }
  } else {
    NIBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 values = load(v);
      NIBBLE_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        sums[q][v] = MulAdd(values, Splat(factors[q][index]), sums[q][v]);
      }
    }
  }
}

template <int kQueries, int kVectors>
NIBBLE_INLINE void StoreSums(const F32 (&sums)[kQueries][kVectors], float* out, size_t stride) {
  NIBBLE_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    NIBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(sums[q][v], out + q * stride + v * kLanes);
  }
}

constexpr size_t kScoreStride = sizeof(TileRow) / sizeof(float);
constexpr size_t kPartialStride = sizeof(PartialAttention) / sizeof(float);

// Turns a query's scores into weights, in the pages of `tile`.
inline void Softmax(const SegmentView& view, KeyRange tile, const AttentionQuery& query,
                    float* scores, PartialAttention& out) {
  const int first = tile.begin / kPageSize * kPageSize;
  const int last = (tile.end + kPageSize - 1) / kPageSize * kPageSize;
  if (query.slope != 0) {
    for (int i = first; i < last; i += kLanes) {
      const F32 distances = ToFloat(LaneIndices() + (view.origin + i - query.position));
      Store(MulAdd(distances, Splat(query.slope * kLog2E), Load(scores + i)), scores + i);
    }
  }
  const KeyRange seen = view.SeenBy(&query, 1);
  for (int i = first; i < Min(seen.begin, last); ++i) scores[i] = -kInfinity;
  for (int i = Max(seen.end, first); i < last; ++i) scores[i] = -kInfinity;

  // A finite start, lest a query that sees nothing here subtract infinity from itself.
  F32 maxima = Splat(-__FLT_MAX__);
  for (int i = first; i < last; i += kPageSize) {
    F32 of_page = Load(scores + i);
    NIBBLE_UNROLL
    for (int v = 1; v < kPageVectors; ++v) of_page = Max(Load(scores + i + v * kLanes), of_page);
    maxima = Max(of_page, maxima);
  }
  const float largest = MaxOfLanes(maxima);
  F32 sums = {};
  for (int i = first; i < last; i += kLanes) {
    const F32 weights = Exp2(Load(scores + i) - largest);
    Store(weights, scores + i);
    sums += weights;
  }
  out.largest = largest;
  out.sum = SumOfLanes(sums);
}

// Few queries leave registers for two pages of keys, or 32 columns of values, at a time.
template <int kQueries>
constexpr int kPagesAtOnce = 2 * kPageVectors* kQueries <= kSumVectors ? 2 : 1;

template <int kQueries>
NIBBLE_INLINE void ScorePages(const SegmentView& view, int page, int head, const TileRow* queries,
                              TileRow* scores) {
  constexpr int kPages = kPagesAtOnce<kQueries>;
  const uint16_t* keys[kPages];
  const uint16_t* upcoming[kPages];
  NIBBLE_FOR(p, kPages) {
    keys[p] = view.Half(page + p, head);
    upcoming[p] = view.Ahead<kPages>(page + p, head);
  }
  const FetchStyle style = BestFetchStyle();
  F32 sums[kQueries][kPages * kPageVectors] = {};
  // Two dimensions of a page's keys are one cache line.
  for (size_t pair = 0; pair < static_cast<size_t>(view.head_dim); pair += 2) {
    NIBBLE_FOR(p, kPages) FetchFromMemory(style, upcoming[p] + pair * kPageSize);
    NIBBLE_FOR(i, 2) {
      const auto load = [&](int v) {
        return LoadF16(keys[v / kPageVectors] + (pair + i) * kPageSize + v % kPageVectors * kLanes);
      };
      AddOuterProduct(queries, pair + i, load, sums);
    }
  }
  StoreSums(sums, scores[0] + page * kPageSize, kScoreStride);
}

// Reads no value outside the segment's keys: the rest of those pages may hold anything.
template <int kQueries>
NIBBLE_INLINE void SumPage(const SegmentView& view, int page, int head, const TileRow* weights,
                           PartialAttention* out) {
  constexpr int kCols = kPagesAtOnce<kQueries> * kPageSize;
  constexpr int kVectors = kCols / kLanes;
  const size_t head_dim = view.head_dim;
  const size_t begin = Max(page * kPageSize, view.keys.begin);
  const size_t end = Min((page + 1) * kPageSize, view.keys.end);
  const uint16_t* upcoming = view.Ahead<1>(view.num_pages + page, head);
  const FetchStyle style = BestFetchStyle();
  for (size_t dim = 0; dim < head_dim; dim += kCols) {
    F32 sums[kQueries][kVectors];
    NIBBLE_FOR(q, kQueries) {
      NIBBLE_FOR(v, kVectors) {
        sums[q][v] = page == 0 ? F32{} : Load(out[q].values + dim + v * kLanes);
      }
    }
    const uint16_t* values =
        view.Half(view.num_pages + page, head) + begin % kPageSize * head_dim + dim;
    for (size_t key = begin; key < end; ++key, values += head_dim, upcoming += kCols) {
      FetchFromMemory(style, upcoming);
      const auto load = [&](int v) { return LoadF16(values + v * kLanes); };
      AddOuterProduct(weights, key, load, sums);
    }
    StoreSums(sums, out[0].values + dim, kPartialStride);
  }
}

// Takes kQueries of each head's `stride` queries. It reads in the order of memory: all heads of a
// half before the next half.
template <int kQueries>
[[gnu::noinline]] void AttendDirectly(const SegmentView& view, const AttentionQuery* queries,
                                      const TileRow* scaled, int stride, TileRow* scores,
                                      PartialAttention* out) {
  for (int page = 0; page < view.num_pages; page += kPagesAtOnce<kQueries>) {
    for (int head = 0; head < view.num_heads; ++head) {
      ScorePages<kQueries>(view, page, head, scaled + head * stride, scores + head * stride);
    }
  }
  for (int first = 0; first < view.num_heads * stride; first += stride) {
    for (int q = first; q < first + kQueries; ++q) {
      Softmax(view, view.keys, queries[q], scores[q], out[q]);
    }
  }
  for (int page = 0; page < view.num_pages; ++page) {
    for (int head = 0; head < view.num_heads; ++head) {
      SumPage<kQueries>(view, page, head, scores + head * stride, out + head * stride);
    }
  }
}

// Fetches a segment's halves in the order of their use, a few lines at a time.
class PageFetcher {
 public:
  explicit PageFetcher(const SegmentView& view) : view_(view) {}

  void Fetch(int num_lines) {
    for (; num_lines > 0 && half_ < 2 * view_.num_pages + kHalvesAhead; num_lines -= kLinesAtOnce) {
      NIBBLE_FOR(line, kLinesAtOnce) {
        FetchToSecondCache(view_.Half(half_) + offset_);
        offset_ += kCacheLine / sizeof(uint16_t);
      }
      if (offset_ < view_.head_dim * kPageSize) continue;
      offset_ = 0;
      ++half_;
    }
  }

 private:
  static constexpr int kLinesAtOnce = 4;

  const SegmentView& view_;
  int half_ = kHalvesAhead;  // Those before it were the last segment's upcoming ones.
  int offset_ = 0;
};

// Keys as [dimension][key], or values as [key][dimension].
using Strip = F32[kSegmentKeys][kStripVectors];

// out[q] = the sum over i in [begin, end) of factors[q][i] * strip[i]
template <int kQueries>
[[gnu::noinline]] void MultiplyStrip(const TileRow* factors, const Strip& strip, size_t begin,
                                     size_t end, float* out, size_t stride) {
  F32 sums[kQueries][kStripVectors] = {};
  for (size_t i = begin; i < end; ++i) {
    AddOuterProduct(
        factors, i, [&](int v) { return strip[i][v]; }, sums);
  }
  StoreSums(sums, out, stride);
}

inline void ScoreKeysByStrips(const SegmentView& view, const AttentionQuery* queries,
                              int num_queries, const TileRow* scaled, TileRow* scores) {
  // The values, as many lines again, are fetched while the keys are used.
  const int num_tiles = (num_queries + kTileQueries - 1) / kTileQueries;
  const int lines_per_tile = (view.head_dim * kStripPages + num_tiles - 1) / num_tiles;
  PageFetcher fetcher(view);
  Strip strip;
  for (int key = 0; key < view.keys.end; key += kStripCols) {
    for (int p = 0; p < kStripPages; ++p) {
      const uint16_t* keys = view.Half(key / kPageSize + p);
      for (int dim = 0; dim < view.head_dim; ++dim, keys += kPageSize) {
        NIBBLE_UNROLL
        for (int v = 0; v < kPageVectors; ++v) {
          strip[dim][p * kPageVectors + v] = LoadF16(keys + v * kLanes);
        }
      }
    }
    ForEachTile<kTileQueries>(0, num_queries, [&]<int kQueries>(int first, Count<kQueries>) {
      fetcher.Fetch(lines_per_tile);
      const KeyRange seen = view.SeenBy(queries + first, kQueries);
      if (seen.end <= key || key + kStripCols <= seen.begin) return;
      MultiplyStrip<kQueries>(scaled + first, strip, 0, view.head_dim, scores[first] + key,
                              kScoreStride);
    });
  }
}

inline void SumValuesByStrips(const SegmentView& view, const AttentionQuery* queries,
                              int num_queries, const TileRow* weights, PartialAttention* out) {
  Strip strip;
  for (int dim = 0; dim < view.head_dim; dim += kStripCols) {
    for (int key = view.keys.begin; key < view.keys.end;) {
      const uint16_t* values =
          view.Half(view.num_pages + key / kPageSize) + key % kPageSize * view.head_dim + dim;
      const int page_end = Min((key / kPageSize + 1) * kPageSize, view.keys.end);
      for (; key < page_end; ++key, values += view.head_dim) {
        NIBBLE_UNROLL
        for (int v = 0; v < kStripVectors; ++v) strip[key][v] = LoadF16(values + v * kLanes);
      }
    }
    ForEachTile<kTileQueries>(0, num_queries, [&]<int kQueries>(int first, Count<kQueries>) {
      const KeyRange seen = view.SeenBy(queries + first, kQueries);
      if (seen.begin >= seen.end) return;
      MultiplyStrip<kQueries>(weights + first, strip, seen.begin, seen.end, out[first].values + dim,
                              kPartialStride);
    });
  }
}

inline void Attend(const KeySegment& segment, const AttentionQuery* queries, int num_queries,
                   PartialAttention* out) {
  const SegmentView view(segment);
  alignas(kCacheLine) TileRow scaled[kQueriesPerBatch];
  alignas(kCacheLine) TileRow scores[kQueriesPerBatch];
  for (int q = 0; q < view.num_heads * num_queries; ++q) {
    for (int i = 0; i < view.head_dim; i += kLanes) {
      Store(Load(queries[q].values + i) * (segment.scale * kLog2E), scaled[q] + i);
    }
  }
  if (view.num_heads > 1 || num_queries <= 2 * kDirectQueries) {
    ForEachTile<kDirectQueries>(0, num_queries, [&]<int kQueries>(int first, Count<kQueries>) {
      AttendDirectly<kQueries>(view, queries + first, scaled + first, num_queries, scores,
                               out + first);
    });
    return;
  }
  ScoreKeysByStrips(view, queries, num_queries, scaled, scores);
  for (int q = 0; q < num_queries; ++q) {
    const int first = q / kTileQueries * kTileQueries;
    const KeyRange tile = view.SeenBy(queries + first, Min(kTileQueries, num_queries - first));
    out[q].sum = 0;
    if (tile.begin < tile.end) Softmax(view, tile, queries[q], scores[q], out[q]);
  }
  SumValuesByStrips(view, queries, num_queries, scores, out);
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
