// Products of one panel of weights with some tokens. Every path gives a sum the same terms in the
// same order, and integer products are exact, so a token's result does not depend on the others.
#pragma once

#include "kernels/cpu/simd/panel_reader.h"
#include "kernels/cpu/simd/plain_matmul.h"

namespace nibble::cpu {
namespace {

// Unpacked, this many blocks take a third of the first-level cache.
constexpr int kChunkBlocks = 16;

// The same block of several tokens.
struct TokenBlocks {
  const ActivationBlock* first;
  size_t stride;

  NIBBLE_INLINE const ActivationBlock& operator[](int token) const { return first[token * stride]; }

  NIBBLE_INLINE TokenBlocks From(int token, int block) const {
    return {first + token * stride + block, stride};
  }
};

NIBBLE_INLINE U32 SplatWord(const void* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return word + U32{};
}

// A run of activations as Dot takes it: where it is, or in every lane.
template <typename Dot>
NIBBLE_INLINE auto RunFor(const int8_t* run) {
  if constexpr (requires { Dot::Add(I32{}, U32{}, run); }) {
    return run;
  } else {
    return SplatWord(run);
  }
}

template <typename Form>
NIBBLE_INLINE F32 Centering(const ActivationBlock& in, int span) {
  return Splat(Form::kSpans == 1 ? in.centering : in.half_centerings[span]);
}

// The integer products of one span of a block, as partial sums.
template <typename Form, int kTokens, typename Block>
NIBBLE_INLINE void MultiplySpan(const Block& block, const TokenBlocks& in, int span,
                                Tile<I32, kTokens>& dots) {
  using Dot = typename Form::Dot;
  NIBBLE_FOR(i, Form::kSpanRuns) {
    const int run = span * Form::kSpanRuns + i;
    U32 levels[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) levels[v] = block.Levels(run, v);
    NIBBLE_FOR(t, kTokens) {
      const auto inputs = RunFor<Dot>(in[t].levels + run * kRunCols);
      const U32 centering = SplatWord(in[t].pair_centerings[Form::kSpans - 1 + span]);
      NIBBLE_FOR(v, kPanelVectors) {
        Pin(dots[t][v] = i == 0 ? Dot::Start(levels[v], inputs, centering)
                                : Dot::Add(dots[t][v], levels[v], inputs));
      }
    }
  }
}

// Scales a span's integer products and adds them to the sums. Each step covers the whole tile
// before the next begins, so that no operation waits in the scheduler for the one before it.
template <typename Form, int kTokens>
NIBBLE_INLINE void AddSpan(const Tile<I32, kTokens> dots, const SpanFactors& factors,
                           const TokenBlocks& in, int span, Tile<F32, kTokens> sums) {
  Tile<F32, kTokens> terms;
  NIBBLE_FOR_TILE(t, v) Pin(terms[t][v] = ToFloat(dots[t][v]));
  NIBBLE_FOR_TILE(t, v) {
    const F32 scale = Splat(in[t].scale);
    Pin(terms[t][v] = Form::kOffsets || Form::Dot::kCentered
                          ? terms[t][v] * scale
                          : MulAdd(terms[t][v], scale, Centering<Form>(in[t], span)));
  }
  NIBBLE_FOR_TILE(t, v) {
    Pin(terms[t][v] = MulAdd(terms[t][v], factors.scales[v], sums[t][v]));
  }
  NIBBLE_FOR_TILE(t, v) {
    sums[t][v] = Form::kOffsets
                     ? MulAdd(factors.offsets[v], Centering<Form>(in[t], span), terms[t][v])
                     : terms[t][v];
  }
}

template <typename Form, int kTokens, typename Block>
NIBBLE_INLINE void AddBlock(const Block& block, const TokenBlocks& in, Tile<F32, kTokens>& sums) {
  NIBBLE_FOR(span, Form::kSpans) {
    Tile<I32, kTokens> dots = {};
    MultiplySpan<Form>(block, in, span, dots);
    NIBBLE_FOR_TILE(t, v) Pin(dots[t][v] = Form::Dot::Total(dots[t][v]));
    AddSpan<Form, kTokens>(dots, block.Factors(span), in, span, sums);
  }
}

// One quantized panel times some tokens. `out` is [num_tokens][kPanelRows]. Calls pass it by
// reference: a copy's wide loads would wait for all earlier stores, which stalls a short panel.
struct PanelProduct {
  const WeightFormat& format;
  const uint8_t* panel;
  TokenBlocks in;
  int num_blocks;
  int num_tokens;
  float* out;

  NIBBLE_INLINE PanelProduct From(int token) const {
    return {
        format, panel, in.From(token, 0), num_blocks, num_tokens - token, out + token * kPanelRows};
  }

  // What whole tiles of this size leave.
  NIBBLE_INLINE PanelProduct AfterTiles(int size) const { return From(num_tokens / size * size); }
};

// One tile of tokens multiplies levels as they are unpacked, while memory streams in.
template <typename Form, int kTokens>
[[gnu::noinline]] void MultiplyPacked(const PanelProduct& product) {
  alignas(kCacheLine) PairedSteps steps;
  PanelReader<Form> reader(product.format, product.panel, steps);
  const TokenBlocks in = product.in;
  const FetchStyle style = BestFetchStyle();
  Tile<F32, kTokens> sums = {};
  for (int i = 0, count = product.num_blocks; i < count; ++i) {
    FetchAhead<Form, kTokens>(style, reader.position());
    const PackedBlock<Form>& block = reader.Next();
    if (Form::kOffsets && i % kSuperGroupBlocks == 0) FetchAhead<Form, kTokens>(style, block.lines);
    AddBlock<Form>(block, in.From(0, i), sums);
  }
  StoreTile(sums, product.out);
}

template <typename Form, int kTokens>
[[gnu::noinline]] SharedFetcher<Form> AddUnpacked(const UnpackedBlock<Form>* blocks, int num_blocks,
                                                  const TokenBlocks in, float* out,
                                                  SharedFetcher<Form> fetcher) {
  Tile<F32, kTokens> sums;
  LoadTile(out, sums);
  for (int i = 0; i < num_blocks; ++i) {
    fetcher.Fetch();
    AddBlock<Form>(blocks[i], in.From(0, i), sums);
  }
  StoreTile(sums, out);
  return fetcher;
}

// All whole tiles, a chunk of columns at a time. The first tile unpacks the chunk for the others.
template <typename Form, int kTokens>
[[gnu::noinline]] void MultiplySharing(const PanelProduct product) {
  alignas(kCacheLine) PairedSteps steps;
  PanelReader<Form> reader(product.format, product.panel, steps);
  alignas(kCacheLine) UnpackedBlock<Form> chunk[kChunkBlocks];
  std::memset(product.out, 0, sizeof(float) * product.num_tokens * kPanelRows);
  for (int first = 0; first < product.num_blocks; first += kChunkBlocks) {
    const int count = Min(kChunkBlocks, product.num_blocks - first);
    SharedFetcher<Form> fetcher(reader.position(), product.num_tokens / kTokens);
    Tile<F32, kTokens> sums;
    LoadTile(product.out, sums);
    for (int i = 0; i < count; ++i) {
      fetcher.Fetch();
      const UnpackingBlock<Form> block = {reader.Next(), chunk[i]};
      AddBlock<Form>(block, product.in.From(0, first + i), sums);
    }
    StoreTile(sums, product.out);
    for (int token = kTokens; token + kTokens <= product.num_tokens; token += kTokens) {
      fetcher = AddUnpacked<Form, kTokens>(chunk, count, product.in.From(token, first),
                                           product.out + token * kPanelRows, fetcher);
    }
  }
}

// Covers the tokens with tiles of kTokens, and the rest with one tile. Every further tile would
// read the panel again while memory stands idle.
template <typename Form, int kTokens>
void MultiplyPackedTiles(const PanelProduct& product) {
  ForEachTile<kTokens>(0, product.num_tokens, [&]<int kSize>(int first, Count<kSize>) {
    MultiplyPacked<Form, kSize>(product.From(first));
  });
}

// Multiplies in vector registers.
struct VectorTiles {
  template <typename Form>
  static void Multiply(const PanelProduct& product) {
    constexpr int kTokens = kIntegerTileTokens;
    if (product.num_tokens == 1) return MultiplyPacked<Form, 1>(product);
    if (product.num_tokens < 2 * kTokens) return MultiplyPackedTiles<Form, kTokens>(product);
    MultiplySharing<Form, kTokens>(product);
    MultiplyPackedTiles<Form, kTokens>(product.AfterTiles(kTokens));
  }
};

// Two spans with offsets serve any format. Kernels take long to compile, so only the formats that
// checkpoints are known to have get their own.
template <typename Tiles, int kBits>
void MultiplyQuantized(const PanelProduct& product) {
  [[maybe_unused]] const bool offsets = product.format.has_zeros || product.format.has_offsets;
  [[maybe_unused]] const bool halves = product.format.group_size < kBlockCols;
  if constexpr (kIntegerTileTokens > 1 && kBits == 6) {
    if (halves && !offsets) return Tiles::template Multiply<BlockForm<6, 2, false>>(product);
  } else if constexpr (kIntegerTileTokens > 1) {
    if (!halves && offsets) return Tiles::template Multiply<BlockForm<kBits, 1, true>>(product);
    if (!halves) return Tiles::template Multiply<BlockForm<kBits, 1, false>>(product);
  }
  MultiplyPackedTiles<BlockForm<kBits, 2, true>, 1>(product);
}

template <typename Tiles>
void MultiplyPanel(const PackedMatrix& matrix, int panel, const Activations& in, float* out) {
  const WeightFormat& format = matrix.format;
  const uint8_t* weights = matrix.data + panel * matrix.panel_stride;
  if (format.bits == 0) {
    const auto multiply = format.type == DType::kBF16  ? MultiplyPlain<DType::kBF16>
                          : format.type == DType::kF16 ? MultiplyPlain<DType::kF16>
                                                       : MultiplyPlain<DType::kF32>;
    return multiply(weights, in.values, matrix.cols, in.num_tokens, out);
  }
  const auto multiply = format.bits == 4   ? MultiplyQuantized<Tiles, 4>
                        : format.bits == 5 ? MultiplyQuantized<Tiles, 5>
                        : format.bits == 6 ? MultiplyQuantized<Tiles, 6>
                                           : MultiplyQuantized<Tiles, 8>;
  const int num_blocks = matrix.cols / kBlockCols;
  multiply({format,
            weights,
            {in.blocks, static_cast<size_t>(num_blocks)},
            num_blocks,
            in.num_tokens,
            out});
  // Takes back the shift of the levels: see kMiddleLevel.
  const float unit = static_cast<float>(1 << format.bits) / 256;
  for (int i = 0; i < in.num_tokens * kPanelRows; i += kLanes) Store(Load(out + i) * unit, out + i);
}

}  // namespace
}  // namespace nibble::cpu
