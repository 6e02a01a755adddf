// Products with GGUF's K formats, for an instruction set that needs a multiplication to widen its
// 16-bit sums. That multiplication also applies a scale's integer step, which leaves a block one
// conversion and one multiply-add in floats. As in matmul.h, every path adds in the same order.
#pragma once

#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/super_group_reader.h"

namespace nibble::cpu {
namespace {

// `sums` are in units of the super-group's scale.
template <typename Form, int kTokens, typename SuperGroup>
NIBBLE_INLINE void AddSteppedBlock(const SuperGroup& group, int block, const TokenBlocks& in,
                                   Tile<F32, kTokens>& sums) {
  Tile<I32, kTokens> totals = {};
  NIBBLE_FOR(span, Form::kSpans) {
    Tile<I32, kTokens> dots = {};
    MultiplySpan<Form>(BlockOf<SuperGroup>{group, block}, in, span, dots);
    U32 steps[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) steps[v] = group.Steps(block, span, v);
    NIBBLE_FOR_TILE(t, v) Pin(dots[t][v] = Form::Dot::TotalTimes(dots[t][v], steps[v]));
    NIBBLE_FOR_TILE(t, v) totals[t][v] += dots[t][v];
  }
  Tile<F32, kTokens> terms;
  NIBBLE_FOR_TILE(t, v) Pin(terms[t][v] = ToFloat(totals[t][v]));
  NIBBLE_FOR_TILE(t, v) sums[t][v] = MulAdd(terms[t][v], Splat(in[t].scale), sums[t][v]);
}

// Calls fetch(block) for each block.
template <typename Form, int kTokens, typename SuperGroup, typename Fetch>
NIBBLE_INLINE void AddSuperGroup(const SuperGroup& group, const TokenBlocks& in, float* out,
                                 Fetch fetch) {
  Tile<F32, kTokens> unscaled = {};
  for (int block = 0; block < kSuperGroupBlocks; ++block) {
    fetch(block);
    AddSteppedBlock<Form>(group, block, in.From(0, block), unscaled);
  }
  Tile<F32, kTokens> sums;
  LoadTile(out, sums);
  F32 factors[kPanelVectors];
  NIBBLE_FOR(v, kPanelVectors) factors[v] = group.Scales(v);
  NIBBLE_FOR_TILE(t, v) Pin(sums[t][v] = MulAdd(unscaled[t][v], factors[v], sums[t][v]));
  if constexpr (Form::kOffsets) {
    NIBBLE_FOR(block, kSuperGroupBlocks) {
      NIBBLE_FOR(v, kPanelVectors) factors[v] = group.Offsets(block, v);
      NIBBLE_FOR_TILE(t, v) {
        Pin(sums[t][v] = MulAdd(factors[v], Splat(in.From(0, block)[t].centering), sums[t][v]));
      }
    }
  }
  StoreTile(sums, out);
}

// The whole tiles after the first. Out of line, so that its loop has all the registers.
template <typename Form, int kTokens>
[[gnu::noinline]] void AddLaterTiles(const UnpackedSuperGroup<Form>& unpacked, const TokenBlocks in,
                                     int num_tokens, float* out, SharedFetcher<Form> fetcher) {
  for (int token = kTokens; token + kTokens <= num_tokens; token += kTokens) {
    AddSuperGroup<Form, kTokens>(unpacked, in.From(token, 0), out + token * kPanelRows,
                                 [&](int) { fetcher.Fetch(); });
  }
}

// All whole tiles. The first unpacks each super-group for the others.
template <typename Form, int kTokens>
[[gnu::noinline]] void AddSteppedSharing(const PanelProduct product) {
  UnpackedSuperGroup<Form> unpacked;
  alignas(kCacheLine) PairedSteps steps;
  for (int first = 0; first < product.num_blocks; first += kSuperGroupBlocks) {
    const UnpackingSuperGroup<Form> unpacking = {{product.panel, first, steps}, unpacked};
    SharedFetcher<Form> fetcher(unpacking.from.Block(0), product.num_tokens / kTokens);
    AddSuperGroup<Form, kTokens>(unpacking, product.in.From(0, first), product.out,
                                 [&](int) { fetcher.Fetch(); });
    AddLaterTiles<Form, kTokens>(unpacked, product.in.From(0, first), product.num_tokens,
                                 product.out, fetcher);
  }
}

// One tile, which multiplies levels as they are unpacked.
template <typename Form, int kTokens>
[[gnu::noinline]] void AddSteppedPacked(const PanelProduct& product) {
  const FetchStyle style = BestFetchStyle();
  alignas(kCacheLine) PairedSteps steps;
  for (int first = 0; first < product.num_blocks; first += kSuperGroupBlocks) {
    const PackedSuperGroup<Form> group(product.panel, first, steps);
    if (Form::kOffsets) FetchAhead<Form, kTokens>(style, group.start());
    AddSuperGroup<Form, kTokens>(group, product.in.From(0, first), product.out, [&](int block) {
      FetchAhead<Form, kTokens>(style, group.Block(block));
    });
  }
}

// Takes the place of VectorTiles, and leaves it the other formats.
struct SteppedTiles {
  template <typename Form>
  static void Multiply(const PanelProduct& product) {
    // Q4_K and Q5_K have offsets, and Q6_K has two spans.
    if constexpr (Form::kBits < 8 && (Form::kOffsets || Form::kSpans == 2)) {
      if (PackedSuperGroup<Form>::Reads(product.format)) return MultiplyStepped<Form>(product);
    }
    VectorTiles::Multiply<Form>(product);
  }

 private:
  template <typename Form>
  static void MultiplyStepped(const PanelProduct& product) {
    constexpr int kTokens = kIntegerTileTokens;
    std::memset(product.out, 0, sizeof(float) * product.num_tokens * kPanelRows);
    if (product.num_tokens == 1) return AddSteppedPacked<Form, 1>(product);
    const int shared =
        product.num_tokens < 2 * kTokens ? 0 : product.num_tokens / kTokens * kTokens;
    if (shared > 0) AddSteppedSharing<Form, kTokens>(product);
    ForEachTile<kTokens>(shared, product.num_tokens, [&]<int kSize>(int first, Count<kSize>) {
      AddSteppedPacked<Form, kSize>(product.From(first));
    });
  }
};

}  // namespace
}  // namespace nibble::cpu
