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
    alignas(kCacheLine) PairedSteps steps;
    PanelReader<Form> reader(product.format, product.panel, steps);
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
  using Fetcher = SharedFetcher<Form>;

  static constexpr int kRuns = Form::kSpanRuns;
  static constexpr int kSpanCols = kRuns * kRunCols;
  // Matrix registers are not renamed, so spans take turns: registers 0 and 1 hold products, 2 and 3
  // activations, and 4 and 5 levels.
  static constexpr int kTurns = 2;
  // So a load that misses the first cache stalls them, and activations are fetched this far ahead.
  static constexpr int kBlocksAhead = 5;

  struct alignas(kCacheLine) Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes = {{1},
                                     {64, 64, kSpanCols, kSpanCols, 64, 64},
                                     {kTokens, kTokens, kTokens, kTokens, kRuns, kRuns}};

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
          [line] "r"(size_t{kCacheLine}), [c] "i"(kTurn), [a] "i"(2 + kTurn), [b] "i"(4 + kTurn)
        : "memory");
  }

  // Starts one span, and stores the products of the one before.
  template <int kTurn>
  NIBBLE_INLINE static void TakeTurn(const Block* chunk, TokenBlocks in, int span, int num_spans,
                                     Tile<I32, kTokens>& dots) {
    if (span < num_spans) Multiply<kTurn>(chunk, in, span);
    if (span == 0) return;
    asm volatile("tilestored %%tmm%c[c], (%[to],%[line],1)"
                 :
                 : [to] "r"(dots), [line] "r"(size_t{kCacheLine}), [c] "i"(1 - kTurn)
                 : "memory");
  }

  [[gnu::noinline]] static Fetcher AddTile(const Block* chunk, int num_blocks, TokenBlocks in,
                                           float* out, Fetcher fetcher) {
    const int num_spans = num_blocks * Form::kSpans;
    Tile<F32, kTokens> sums;
    LoadTile(out, sums);
    Tile<I32, kTokens> dots[kTurns];
    for (int span = 0; span <= num_spans; ++span) {
      if (span % kTurns == 0) {
        TakeTurn<0>(chunk, in, span, num_spans, dots[0]);
      } else {
        TakeTurn<1>(chunk, in, span, num_spans, dots[1]);
      }
      if (span == 0) continue;
      const int block = (span - 1) / Form::kSpans;
      const int half = (span - 1) % Form::kSpans;
      if (half == 0) fetcher.Fetch();
      // After this tile's last block comes the next tile's first.
      const size_t ahead =
          kBlocksAhead + (block + kBlocksAhead < num_blocks ? 0 : kTokens * in.stride - num_blocks);
      const SpanFactors factors = chunk[block].spans[half];
      const ActivationBlock* token = in.first + block;
      NIBBLE_FOR(t, kTokens) {
        AddSpan<Form, 1>(&dots[span % kTurns][t], factors, {token, 0}, half, &sums[t]);
        if (half == 0) __builtin_prefetch(token + ahead);
        token += in.stride;
        asm("" : "+r"(token));  // Or GCC keeps 16 pointers, by way of the stack.
      }
    }
    StoreTile(sums, out);
    return fetcher;
  }
};

// Takes the place of VectorTiles, and leaves it the tokens that fill no tile. It also leaves it a
// batch of few tiles, which does better by multiplying while it unpacks.
struct AmxTiles {
  template <typename Form>
  static void Multiply(const PanelProduct& product) {
    constexpr int kTokens = AmxKernel<Form>::kTokens;
    if (product.num_tokens < 4 * kTokens) return VectorTiles::Multiply<Form>(product);
    AmxKernel<Form>::Run(product);
    VectorTiles::Multiply<Form>(product.AfterTiles(kTokens));
  }
};

}  // namespace
}  // namespace nibble::cpu
