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
NIBBLE_INLINE void AddSpan(const Tile<I32, kTokens>& dots, const SpanFactors& factors,
                           const TokenBlocks& in, int span, Tile<F32, kTokens>& sums) {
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
    AddSpan<Form>(dots, block.spans[span], in, span, sums);
  }
}

template <int kTokens>
NIBBLE_INLINE void StoreTile(const Tile<F32, kTokens>& sums, float* out) {
  NIBBLE_FOR_TILE(t, v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
}

// Fetches a block's levels, and a line more for its scales.
template <typename Form>
NIBBLE_INLINE void PrefetchBlock(const uint8_t* at) {
  NIBBLE_UNROLL
  for (int line = 0; line <= Form::kBits; ++line) __builtin_prefetch(at + line * kCacheLine);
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
  // The next chunk's weights, until a tile has fetched them.
  const uint8_t* upcoming;
};

template <typename Form, int kTokens>
[[gnu::noinline]] void AddChunk(Chunk<Form>& chunk, TokenBlocks in, float* out) {
  Tile<F32, kTokens> sums;
  NIBBLE_FOR_TILE(t, v) sums[t][v] = Load(out + t * kPanelRows + v * kLanes);
  const uint8_t* upcoming = chunk.upcoming;
  chunk.upcoming = nullptr;
  for (int i = 0; i < chunk.num_blocks; ++i, ++in.first) {
    if (upcoming != nullptr) PrefetchBlock<Form>(upcoming + i * (Form::kBits + 1) * kCacheLine);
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

// Several tokens share the unpacking, a chunk of columns at a time.
template <typename Form>
void MultiplyUnpacked(const PackedMatrix& matrix, const uint8_t* panel, const Activations& in,
                      float* out) {
  const int num_blocks = matrix.cols / kBlockCols;
  PanelReader<Form> reader(matrix.format, panel);
  alignas(kCacheLine) Chunk<Form> chunk;
  std::memset(out, 0, sizeof(float) * in.num_tokens * kPanelRows);
  for (int first = 0; first < num_blocks; first += kChunkBlocks) {
    chunk.num_blocks = Min(kChunkBlocks, num_blocks - first);
    for (int i = 0; i < chunk.num_blocks; ++i) chunk.blocks[i].Unpack(reader.Next());
    chunk.upcoming = reader.position();
    AddChunkToTiles<Form, kIntegerTileTokens>(
        chunk, {in.blocks + first, static_cast<size_t>(num_blocks)}, in.num_tokens, out);
  }
}

template <typename Form, bool kTiled = true>
void MultiplyForm(const PackedMatrix& matrix, const uint8_t* panel, const Activations& in,
                  float* out) {
  if (kTiled && in.num_tokens > 1) {
    if constexpr (kTiled) MultiplyUnpacked<Form>(matrix, panel, in, out);
  } else {
    for (size_t token = 0; token < static_cast<size_t>(in.num_tokens); ++token) {
      MultiplyPacked<Form>(matrix, panel, in.blocks + token * matrix.cols / kBlockCols,
                           out + token * kPanelRows);
    }
  }
  for (int i = 0; i < in.num_tokens * kPanelRows; i += kLanes) {
    Store(Load(out + i) * (1 / Form::kLevelUnit), out + i);
  }
}

// Two spans with offsets serve any format. Kernels take long to compile, so only the formats that
// checkpoints are known to have get their own.
template <int kBits>
auto ChooseForm(const WeightFormat& format) {
  [[maybe_unused]] const bool offsets = format.has_zeros || format.has_offsets;
  if constexpr (kIntegerTileTokens > 1 && kBits == 6) {
    if (format.group_size < kBlockCols && !offsets) return MultiplyForm<BlockForm<6, 2, false>>;
  } else if constexpr (kIntegerTileTokens > 1) {
    if (format.group_size >= kBlockCols) {
      return offsets ? MultiplyForm<BlockForm<kBits, 1, true>>
                     : MultiplyForm<BlockForm<kBits, 1, false>>;
    }
  }
  return MultiplyForm<BlockForm<kBits, 2, true>, false>;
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

inline void MultiplyPanel(const PackedMatrix& matrix, int panel, const Activations& in,
                          float* out) {
  const WeightFormat& format = matrix.format;
  const uint8_t* weights = matrix.data + panel * matrix.panel_bytes;
  if (format.bits != 0) {
    const auto multiply = format.bits == 4   ? ChooseForm<4>(format)
                          : format.bits == 5 ? ChooseForm<5>(format)
                          : format.bits == 6 ? ChooseForm<6>(format)
                                             : ChooseForm<8>(format);
    return multiply(matrix, weights, in, out);
  }
  const size_t cols = matrix.cols;
  ForEachTile<kFloatTilePanels>(0, in.num_tokens, [&]<int kTokens>(int token, Count<kTokens>) {
    const auto multiply = format.type == DType::kBF16  ? MultiplyPlain<DType::kBF16, kTokens>
                          : format.type == DType::kF16 ? MultiplyPlain<DType::kF16, kTokens>
                                                       : MultiplyPlain<DType::kF32, kTokens>;
    multiply(weights, in.values + token * cols, cols, out + token * kPanelRows);
  });
}

}  // namespace
}  // namespace nibble::cpu
