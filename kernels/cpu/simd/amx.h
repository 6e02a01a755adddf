// Integer products of 16 tokens at once in Intel's matrix unit. They are exact and the scaling is
// AVX-512's, so the results have the same bits as without it.
#pragma once

#include "kernels/cpu/simd/matmul.h"

namespace nibble::cpu {
namespace {

template <typename Form>
class AmxKernel {
 public:
  static constexpr int kTokens = 16;

  // All whole tiles, a chunk of columns at a time.
  static void Run(const PanelProduct& product) {
    PanelReader<Form> reader(product.format, product.panel);
    alignas(kCacheLine) Block chunk[kChunkBlocks];
    std::memset(product.out, 0, sizeof(float) * product.num_tokens * kPanelRows);
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
    for (int first = 0; first < product.num_blocks; first += kChunkBlocks) {
      const int count = Min(kChunkBlocks, product.num_blocks - first);
      Fetcher fetcher(reader.position(), product.num_tokens / kTokens);
      for (int i = 0; i < count; ++i) Unpack({reader.Next(), chunk[i]});
      for (int token = 0; token + kTokens <= product.num_tokens; token += kTokens) {
        fetcher = AddTile(chunk, count, product.in.From(token, first),
                          product.out + token * kPanelRows, fetcher);
      }
    }
    asm volatile("tilerelease" ::);  // A thread that holds no tiles is cheaper to switch.
  }

 private:
  using Block = UnpackedBlock<Form>;
  using Fetcher = SharedFetcher<Form, 1>;

  static constexpr int kRuns = Form::kSpanRuns;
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

  NIBBLE_INLINE static void Unpack(const UnpackingBlock<Form>& block) {
    NIBBLE_FOR(run, kBlockRuns) block.Levels(run, 0);
    NIBBLE_FOR(span, Form::kSpans) block.Factors(span);
  }

  template <int kTurn>
  NIBBLE_INLINE static void Multiply(const Block* chunk, TokenBlocks in, unsigned span) {
    const unsigned block = span / Form::kSpans;
    const unsigned run = span % Form::kSpans * kRuns;
    asm volatile(
        "tilezero %%tmm%c[c]\n"
        "tileloadd (%[inputs],%[stride],1), %%tmm%c[a]\n"
        "tileloadd (%[levels],%[line],1), %%tmm%c[b]\n"
        "tdpbsud %%tmm%c[b], %%tmm%c[a], %%tmm%c[c]"
        :
        : [inputs] "r"(in.first[block].levels + run * kRunCols),
          [stride] "r"(in.stride * sizeof(ActivationBlock)), [levels] "r"(chunk[block].levels[run]),
          [line] "r"(size_t{kCacheLine}), [c] "i"(kTurn), [a] "i"(4 + kTurn % 2),
          [b] "i"(6 + kTurn % 2)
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
  NIBBLE_INLINE static void TakeTurn(const Block* chunk, TokenBlocks in, int span, int num_spans,
                                     Tile<I32, kTokens> (&dots)[kTurns]) {
    if (span < num_spans) Multiply<kTurn>(chunk, in, span);
    if (span >= 2) Fetch<kTurn ^ 2>(dots[kTurn ^ 2]);
  }

  [[gnu::noinline]] static Fetcher AddTile(const Block* chunk, int num_blocks, TokenBlocks in,
                                           float* out, Fetcher fetcher) {
    const int num_spans = num_blocks * Form::kSpans;
    Tile<F32, kTokens> sums;
    LoadTile(out, sums);
    Tile<I32, kTokens> dots[kTurns];
    for (int span = 0; span < num_spans + kTurns; ++span) {
      if (span % kTurns == 0) TakeTurn<0>(chunk, in, span, num_spans, dots);
      if (span % kTurns == 1) TakeTurn<1>(chunk, in, span, num_spans, dots);
      if (span % kTurns == 2) TakeTurn<2>(chunk, in, span, num_spans, dots);
      if (span % kTurns == 3) TakeTurn<3>(chunk, in, span, num_spans, dots);
      if (span < kTurns) continue;
      const int block = (span - kTurns) / Form::kSpans;
      const int half = span % Form::kSpans;
      if (half == 0) fetcher.Fetch();
      NIBBLE_FOR(t, kTokens) {
        AddSpan<Form, 1>(&dots[span % kTurns][t], chunk[block].spans[half], in.From(t, block), half,
                         &sums[t]);
      }
    }
    StoreTile(sums, out);
    return fetcher;
  }
};

// Takes the place of VectorTiles, and leaves it the tokens that fill no tile.
struct AmxTiles {
  template <typename Form>
  static void Multiply(PanelProduct product) {
    constexpr int kTokens = AmxKernel<Form>::kTokens;
    if (product.num_tokens >= kTokens) {
      AmxKernel<Form>::Run(product);
      product.Skip(product.num_tokens / kTokens * kTokens);
    }
    VectorTiles::Multiply<Form>(product);
  }
};

}  // namespace
}  // namespace nibble::cpu
