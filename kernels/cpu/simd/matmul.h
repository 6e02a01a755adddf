// Products of one panel of weights with some tokens. Every path gives a sum the same terms in the
// same order, and integer products are exact, so a token's result does not depend on the others.
#pragma once

#include "kernels/cpu/simd/panel_reader.h"

namespace nibble::cpu {
namespace {

// How far ahead of its loads a stream of weights is fetched: some times memory's latency.
constexpr int kPrefetchBytes = 3072;
// Unpacked, this many blocks take a third of the first-level cache.
constexpr int kChunkBlocks = 16;

// A value for each of some tokens and each row of a panel.
template <typename Vector, int kTokens>
using Tile = Vector[kTokens][kPanelVectors];

#define NIBBLE_FOR_TILE(t, v) \
  NIBBLE_FOR(t, kTokens)      \
    NIBBLE_FOR(v, kPanelVectors)

// The same block of several tokens.
struct TokenBlocks {
  const ActivationBlock* first;
  size_t stride;

  NIBBLE_INLINE const ActivationBlock& operator[](int token) const { return first[token * stride]; }

  template <typename Form>
  NIBBLE_INLINE F32 Centering(int token, int span) const {
    const ActivationBlock& block = (*this)[token];
    return Splat(Form::kSpans == 1 ? block.centering : block.half_centerings[span]);
  }

  NIBBLE_INLINE U32 Run(int token, int run) const {
    uint32_t word = 0;
    std::memcpy(&word, (*this)[token].levels + run * kRunCols, sizeof(word));
    return word + U32{};
  }
};

// The integer products over runs [first, first + kRuns) of a block.
template <typename Dot, int kRuns, int kTokens, typename Block>
NIBBLE_INLINE void MultiplyRuns(const Block& block, const TokenBlocks& in, int first,
                                Tile<I32, kTokens>& dots) {
  constexpr int kRunsPerSum = Dot::kRunsPerSum < kRuns ? Dot::kRunsPerSum : kRuns;
  Tile<I32, kTokens> partial = {};
  NIBBLE_FOR(i, kRuns) {
    U32 levels[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) levels[v] = block.Levels(first + i, v);
    NIBBLE_FOR_TILE(t, v) {
      const U32 inputs = in.Run(t, first + i);
      partial[t][v] = i % kRunsPerSum == 0 ? Dot::Multiply(levels[v], inputs)
                                           : Dot::Add(partial[t][v], levels[v], inputs);
      Pin(partial[t][v]);
    }
    if ((i + 1) % kRunsPerSum != 0) continue;
    NIBBLE_FOR_TILE(t, v) {
      dots[t][v] = Dot::Total(partial[t][v]) + (i < kRunsPerSum ? I32{} : dots[t][v]);
      Pin(dots[t][v]);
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
                          : MulAdd(terms[t][v], scale, in.Centering<Form>(t, span)));
  }
  NIBBLE_FOR_TILE(t, v) {
    Pin(terms[t][v] = MulAdd(terms[t][v], factors.scales[v], sums[t][v]));
  }
  NIBBLE_FOR_TILE(t, v) {
    sums[t][v] = Form::kOffsets
                     ? MulAdd(factors.offsets[v], in.Centering<Form>(t, span), terms[t][v])
                     : terms[t][v];
  }
}

template <typename Form, int kTokens, typename Block>
NIBBLE_INLINE void AddBlock(const Block& block, const TokenBlocks& in, Tile<F32, kTokens>& sums) {
  constexpr int kRuns = kBlockRuns / Form::kSpans;
  NIBBLE_FOR(span, Form::kSpans) {
    Tile<I32, kTokens> dots = {};
    MultiplyRuns<typename Form::Dot, kRuns>(block, in, span * kRuns, dots);
    AddSpan<Form, kTokens>(dots, block.spans[span], in, span, sums);
  }
}

template <int kTokens>
NIBBLE_INLINE void LoadTile(const float* from, Tile<F32, kTokens>& sums) {
  NIBBLE_FOR_TILE(t, v) sums[t][v] = Load(from + t * kPanelRows + v * kLanes);
}

template <int kTokens>
NIBBLE_INLINE void StoreTile(const Tile<F32, kTokens>& sums, float* out) {
  NIBBLE_FOR_TILE(t, v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
}

// Fetches a block's levels, and a line more for its scales. Returns where they end.
template <typename Form>
NIBBLE_INLINE const uint8_t* PrefetchBlock(const uint8_t* at) {
  NIBBLE_UNROLL
  for (int line = 0; line <= Form::kBits; ++line) __builtin_prefetch(at + line * kCacheLine);
  return at + (Form::kBits + 1) * kCacheLine;
}

// A lone token multiplies levels as they are unpacked, while memory streams in.
template <typename Form>
[[gnu::noinline]] void MultiplyPacked(const PackedMatrix& matrix, const uint8_t* panel,
                                      const ActivationBlock* in, float* out) {
  PanelReader<Form> reader(matrix.format, panel);
  Tile<F32, 1> sums = {};
  for (const ActivationBlock* end = in + matrix.cols / kBlockCols; in < end; ++in) {
    PrefetchBlock<Form>(reader.position() + kPrefetchBytes);
    AddBlock<Form>(reader.Next(), {in, 0}, sums);
  }
  StoreTile(sums, out);
}

template <typename Form>
struct Chunk {
  UnpackedBlock<Form> blocks[kChunkBlocks];
  int num_blocks;
  const uint8_t* upcoming;

  // The next chunk's weights for the first tile to fetch, and null for the others.
  const uint8_t* TakeUpcoming() {
    const uint8_t* taken = upcoming;
    upcoming = nullptr;
    return taken;
  }
};

template <typename Form, int kTokens>
[[gnu::noinline]] void AddChunk(Chunk<Form>& chunk, TokenBlocks in, float* out) {
  Tile<F32, kTokens> sums;
  LoadTile(out, sums);
  const uint8_t* upcoming = chunk.TakeUpcoming();
  for (int i = 0; i < chunk.num_blocks; ++i, ++in.first) {
    if (upcoming != nullptr) upcoming = PrefetchBlock<Form>(upcoming);
    AddBlock<Form>(chunk.blocks[i], in, sums);
  }
  StoreTile(sums, out);
}

// Covers the tokens with tiles of kTokens, and the rest with tiles of half as many.
template <typename Form, int kTokens>
void AddChunkToTiles(Chunk<Form>& chunk, TokenBlocks in, int num_tokens, float* out) {
  for (; num_tokens >= kTokens; num_tokens -= kTokens) {
    AddChunk<Form, kTokens>(chunk, in, out);
    in.first += kTokens * in.stride;
    out += kTokens * kPanelRows;
  }
  if constexpr (kTokens > 1) AddChunkToTiles<Form, kTokens / 2>(chunk, in, num_tokens, out);
}

// Adds the products of a panel's chunks to the sums of all tokens, in vector registers.
template <typename Form>
struct VectorTiles {
  explicit VectorTiles(int /*num_tokens*/) {}

  void Add(Chunk<Form>& chunk, TokenBlocks in, int num_tokens, float* out) const {
    AddChunkToTiles<Form, kIntegerTileTokens>(chunk, in, num_tokens, out);
  }
};

// Several tokens share the unpacking, a chunk of columns at a time.
template <typename Form, typename Tiles>
void MultiplyUnpacked(const PackedMatrix& matrix, const uint8_t* panel, const Activations& in,
                      float* out) {
  const int num_blocks = matrix.cols / kBlockCols;
  PanelReader<Form> reader(matrix.format, panel);
  const Tiles tiles(in.num_tokens);
  alignas(kCacheLine) Chunk<Form> chunk;
  std::memset(out, 0, sizeof(float) * in.num_tokens * kPanelRows);
  for (int first = 0; first < num_blocks; first += kChunkBlocks) {
    chunk.num_blocks = Min(kChunkBlocks, num_blocks - first);
    for (int i = 0; i < chunk.num_blocks; ++i) chunk.blocks[i].Unpack(reader.Next());
    chunk.upcoming = reader.position();
    tiles.Add(chunk, {in.blocks + first, static_cast<size_t>(num_blocks)}, in.num_tokens, out);
  }
}

template <typename Form>
void MultiplyEachPacked(const PackedMatrix& matrix, const uint8_t* panel, const Activations& in,
                        float* out) {
  for (size_t token = 0; token < static_cast<size_t>(in.num_tokens); ++token) {
    MultiplyPacked<Form>(matrix, panel, in.blocks + token * matrix.cols / kBlockCols,
                         out + token * kPanelRows);
  }
}

template <template <typename> class Tiles, typename Form>
auto ChoosePath(int num_tokens) {
  return num_tokens > 1 ? MultiplyUnpacked<Form, Tiles<Form>> : MultiplyEachPacked<Form>;
}

// Two spans with offsets serve any format. Kernels take long to compile, so only the formats that
// checkpoints are known to have get their own.
template <template <typename> class Tiles, int kBits>
auto ChooseKernel(const WeightFormat& format, [[maybe_unused]] int num_tokens) {
  [[maybe_unused]] const bool offsets = format.has_zeros || format.has_offsets;
  if constexpr (kIntegerTileTokens > 1 && kBits == 6) {
    if (format.group_size < kBlockCols && !offsets) {
      return ChoosePath<Tiles, BlockForm<6, 2, false>>(num_tokens);
    }
  } else if constexpr (kIntegerTileTokens > 1) {
    if (format.group_size >= kBlockCols) {
      return offsets ? ChoosePath<Tiles, BlockForm<kBits, 1, true>>(num_tokens)
                     : ChoosePath<Tiles, BlockForm<kBits, 1, false>>(num_tokens);
    }
  }
  return MultiplyEachPacked<BlockForm<kBits, 2, true>>;
}

template <DType kType, int kTokens>
[[gnu::noinline]] void MultiplyPlain(const uint8_t* at, const float* in, size_t cols, float* out) {
  Tile<F32, kTokens> sums = {};
  for (size_t col = 0; col < cols; ++col) {
    __builtin_prefetch(at + kPrefetchBytes);
    NIBBLE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v, at += kVectorBytes<kType>) {
      const F32 weights = LoadTyped<kType>(at);
      NIBBLE_FOR(t, kTokens) {
        sums[t][v] = MulAdd(weights, Splat(in[t * cols + col]), sums[t][v]);
      }
    }
  }
  StoreTile(sums, out);
}

// Each token's row takes an address register, so tiles stop at 12 even where more sums would fit.
template <DType kType, int kTokens = (kFloatTilePanels < 12 ? kFloatTilePanels : 12)>
void MultiplyPlainTiles(const uint8_t* panel, const float* in, size_t cols, int num_tokens,
                        float* out) {
  for (; num_tokens >= kTokens; num_tokens -= kTokens) {
    MultiplyPlain<kType, kTokens>(panel, in, cols, out);
    in += kTokens * cols;
    out += kTokens * kPanelRows;
  }
  if constexpr (kTokens > 1) {
    MultiplyPlainTiles<kType, kTokens == 6 ? 4 : kTokens / 2>(panel, in, cols, num_tokens, out);
  }
}

template <template <typename> class Tiles>
void MultiplyPanel(const PackedMatrix& matrix, int panel, const Activations& in, float* out) {
  const WeightFormat& format = matrix.format;
  const uint8_t* weights = matrix.data + panel * matrix.panel_bytes;
  if (format.bits == 0) {
    const auto multiply = format.type == DType::kBF16  ? MultiplyPlainTiles<DType::kBF16>
                          : format.type == DType::kF16 ? MultiplyPlainTiles<DType::kF16>
                                                       : MultiplyPlainTiles<DType::kF32>;
    return multiply(weights, in.values, matrix.cols, in.num_tokens, out);
  }
  const auto multiply = format.bits == 4   ? ChooseKernel<Tiles, 4>(format, in.num_tokens)
                        : format.bits == 5 ? ChooseKernel<Tiles, 5>(format, in.num_tokens)
                        : format.bits == 6 ? ChooseKernel<Tiles, 6>(format, in.num_tokens)
                                           : ChooseKernel<Tiles, 8>(format, in.num_tokens);
  multiply(matrix, weights, in, out);
  // Takes back the shift of the levels: see kMiddleLevel.
  const float unit = static_cast<float>(1 << format.bits) / 256;
  for (int i = 0; i < in.num_tokens * kPanelRows; i += kLanes) Store(Load(out + i) * unit, out + i);
}

inline void StorePanel(const float* results, int num_tokens, int count, bool adds, size_t stride,
                       float* out) {
  for (int token = 0; token < num_tokens; ++token, results += kPanelRows, out += stride) {
    ForEachVector(count, [=](int i, int lanes) {
      const F32 values = Load(results + i);
      StoreSome(adds ? LoadSome(out + i, lanes) + values : values, lanes, out + i);
    });
  }
}

}  // namespace
}  // namespace nibble::cpu
