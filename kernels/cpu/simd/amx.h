// Integer products of 16 tokens at once in Intel's matrix unit. They are exact and the scaling is
// AVX-512's, so the results have the same bits as without it.
#pragma once

#include "kernels/cpu/simd/matmul.h"

namespace nibble::cpu {
namespace {

// See VectorTiles.
template <typename Form>
class AmxTiles {
 public:
  explicit AmxTiles(int num_tokens) : in_use_(num_tokens >= kTokens) {
    if (in_use_) asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }

  // A thread that holds no tiles is cheaper to switch.
  ~AmxTiles() {
    if (in_use_) asm volatile("tilerelease" ::);
  }

  void Add(Chunk<Form>& chunk, TokenBlocks in, int num_tokens, float* out) const {
    for (; num_tokens >= kTokens; num_tokens -= kTokens, out += kTokens * kPanelRows) {
      AddTile(chunk, in, out);
      in.first += kTokens * in.stride;
    }
    AddChunkToTiles<Form, kIntegerTileTokens>(chunk, in, num_tokens, out);
  }

 private:
  static constexpr int kTokens = 16;
  static constexpr int kRuns = kBlockRuns / Form::kSpans;
  static constexpr int kSpanCols = kRuns * kRunCols;
  // Matrix registers are not renamed, so spans take turns: registers 0 to 3 hold products, 4 and 5
  // activations, and 6 and 7 levels.
  static constexpr int kTurns = 4;

  struct alignas(kCacheLine) Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes = {
      {1},
      {64, 64, 64, 64, kSpanCols, kSpanCols, 64, 64},
      {kTokens, kTokens, kTokens, kTokens, kTokens, kTokens, kRuns, kRuns}};

  template <int kTurn>
  NIBBLE_INLINE static void Multiply(const Chunk<Form>& chunk, TokenBlocks in, unsigned span) {
    const unsigned block = span / Form::kSpans;
    const unsigned run = span % Form::kSpans * kRuns;
    asm volatile(
        "tilezero %%tmm%c[c]\n"
        "tileloadd (%[inputs],%[stride],1), %%tmm%c[a]\n"
        "tileloadd (%[levels],%[line],1), %%tmm%c[b]\n"
        "tdpbsud %%tmm%c[b], %%tmm%c[a], %%tmm%c[c]"
        :
        : [inputs] "r"(in.first[block].levels + run * kRunCols),
          [stride] "r"(in.stride * sizeof(ActivationBlock)),
          [levels] "r"(chunk.blocks[block].levels[run]), [line] "r"(size_t{kCacheLine}),
          [c] "i"(kTurn), [a] "i"(4 + kTurn % 2), [b] "i"(6 + kTurn % 2)
        : "memory");
  }

  template <int kTurn>
  NIBBLE_INLINE static void Fetch(Tile<I32, kTokens>& dots) {
    asm volatile("tilestored %%tmm%c[c], (%[to],%[line],1)"
                 :
                 : [to] "r"(dots), [line] "r"(size_t{kCacheLine}), [c] "i"(kTurn)
                 : "memory");
  }

  // Starts one span, and fetches the products of the one that started two turns ago.
  template <int kTurn>
  NIBBLE_INLINE static void TakeTurn(const Chunk<Form>& chunk, TokenBlocks in, int span,
                                     Tile<I32, kTokens> (&dots)[kTurns]) {
    if (span < chunk.num_blocks * Form::kSpans) Multiply<kTurn>(chunk, in, span);
    if (span >= 2) Fetch<kTurn ^ 2>(dots[kTurn ^ 2]);
  }

  [[gnu::noinline]] static void AddTile(Chunk<Form>& chunk, TokenBlocks in, float* out) {
    const int num_spans = chunk.num_blocks * Form::kSpans;
    const uint8_t* upcoming = chunk.TakeUpcoming();
    Tile<F32, kTokens> sums;
    LoadTile(out, sums);
    Tile<I32, kTokens> dots[kTurns];
    for (int span = 0; span < num_spans + kTurns; ++span) {
      if (span % kTurns == 0) TakeTurn<0>(chunk, in, span, dots);
      if (span % kTurns == 1) TakeTurn<1>(chunk, in, span, dots);
      if (span % kTurns == 2) TakeTurn<2>(chunk, in, span, dots);
      if (span % kTurns == 3) TakeTurn<3>(chunk, in, span, dots);
      if (span < kTurns) continue;
      const int block = (span - kTurns) / Form::kSpans;
      const int half = span % Form::kSpans;
      if (upcoming != nullptr && half == 0) upcoming = PrefetchBlock<Form>(upcoming);
      NIBBLE_FOR(t, kTokens) {
        AddSpan<Form, 1>(&dots[span % kTurns][t], chunk.blocks[block].spans[half],
                         {in.first + block + t * in.stride, 0}, half, &sums[t]);
      }
    }
    StoreTile(sums, out);
  }

  const bool in_use_;
};

}  // namespace
}  // namespace nibble::cpu
