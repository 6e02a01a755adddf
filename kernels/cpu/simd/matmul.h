// Products of one panel of weights with a few tokens, and the conversions that go with them.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace nibble::cpu {
namespace {

// How far ahead of its loads a stream of weights is fetched: some times memory's latency.
constexpr int kPrefetchBytes = 3072;

inline void Quantize(const float* in, int num_blocks, ActivationBlock* out) {
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  for (int block = 0; block < num_blocks; ++block, in += kBlockCols) {
    // As integers, magnitudes keep their order and NaN is the largest.
    I32 magnitudes = {};
    NIBBLE_UNROLL
    for (int i = 0; i < kBlockCols; i += kLanes) {
      magnitudes = larger(magnitudes, reinterpret_cast<I32>(Load(in + i)) & 0x7FFFFFFF);
    }
    const auto largest = __builtin_bit_cast(float, ReduceLanes(magnitudes, larger));
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    F32 sums = {};
    NIBBLE_UNROLL
    for (int i = 0; i < kBlockCols; i += kLanes) {
      const F32 shifted = MulAdd(Load(in + i), Splat(inverse), Splat(kRounder));
      StoreLowBytes(reinterpret_cast<I32>(shifted), out[block].levels + i);
      sums += shifted - kRounder;
    }
    out[block].scale = largest / 127;
    out[block].sum = out[block].scale * SumOfLanes(sums);
  }
}

// A group's weights are scales * stored level + offsets.
struct GroupScales {
  F32 scales[kPanelVectors];
  F32 offsets[kPanelVectors];
};

// Reads a group's header and returns where its levels start.
template <int kBits>
NIBBLE_INLINE const uint8_t* ReadGroup(const WeightFormat& format, const uint8_t* at,
                                       GroupScales& group) {
  NIBBLE_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    group.scales[v] = format.type == DType::kF16    ? LoadF16(at + v * kLanes * 2)
                      : format.type == DType::kBF16 ? LoadBF16(at + v * kLanes * 2)
                                                    : Load(at + v * kLanes * 4);
  }
  at += kPanelRows * (format.type == DType::kF32 ? 4 : 2);
  NIBBLE_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 zeros = format.has_zeros ? ToFloat(LoadU8(at + v * kLanes) - (kBits == 8 ? 128 : 0))
                                       : Splat(kBits == 8 ? 0 : 8);
    group.offsets[v] = group.scales[v] * -zeros;
  }
  return format.has_zeros ? at + kPanelRows : at;
}

template <int kTokens>
NIBBLE_INLINE void StoreTile(const F32 (&sums)[kTokens][kPanelVectors], float* out) {
  NIBBLE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NIBBLE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) Store(sums[t][v], out + t * kPanelRows + v * kLanes);
  }
}

template <int kBits, int kTokens>
[[gnu::noinline]] void MultiplyQuantized(const PackedMatrix& matrix, const uint8_t* at,
                                         const ActivationBlock* in, float* out) {
  constexpr int kBlockBytes = kPanelRows * kBlockCols * kBits / 8;
  const WeightFormat format = matrix.format;
  const size_t stride = matrix.cols / kBlockCols;
  F32 sums[kTokens][kPanelVectors] = {};
  GroupScales group = {};
  int cols_left_in_group = 0;
  for (const ActivationBlock* end = in + stride; in < end; ++in) {
    // One line more than the levels take, for the header.
    NIBBLE_UNROLL
    for (int i = 0; i <= kBlockBytes; i += kCacheLine) __builtin_prefetch(at + kPrefetchBytes + i);
    if (cols_left_in_group == 0) {
      at = ReadGroup<kBits>(format, at, group);
      cols_left_in_group = format.group_size;
    }
    F32 dots[kTokens][kPanelVectors];
    DotBlock<kBits>(at, in, stride, dots);
    NIBBLE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const ActivationBlock& block = in[t * stride];
      NIBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const F32 shifted = MulAdd(group.offsets[v], Splat(block.sum), sums[t][v]);
        sums[t][v] = MulAdd(dots[t][v], group.scales[v] * block.scale, shifted);
      }
    }
    at += kBlockBytes;
    cols_left_in_group -= kBlockCols;
  }
  StoreTile(sums, out);
}

template <DType kType, int kTokens>
[[gnu::noinline]] void MultiplyPlain(const uint8_t* at, const float* in, size_t cols, float* out) {
  constexpr int kVectorBytes = kLanes * (kType == DType::kF32 ? 4 : 2);
  F32 sums[kTokens][kPanelVectors] = {};
  for (size_t col = 0; col < cols; ++col) {
    __builtin_prefetch(at + kPrefetchBytes);
    NIBBLE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v, at += kVectorBytes) {
      const F32 weights = LoadTyped<kType>(at);
      NIBBLE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t][v] = MulAdd(weights, Splat(in[t * cols + col]), sums[t][v]);
      }
    }
  }
  StoreTile(sums, out);
}

inline void MultiplyPanel(const PackedMatrix& matrix, int panel, const Activations& in,
                          float* out) {
  const uint8_t* weights = matrix.data + panel * matrix.panel_bytes;
  const size_t cols = matrix.cols;
  if (matrix.format.bits != 0) {
    ForEachTile<kIntegerTileTokens>(0, in.num_tokens, [&]<int kTokens>(int token, Count<kTokens>) {
      const auto multiply =
          matrix.format.bits == 4 ? MultiplyQuantized<4, kTokens> : MultiplyQuantized<8, kTokens>;
      multiply(matrix, weights, in.blocks + token * cols / kBlockCols, out + token * kPanelRows);
    });
    return;
  }
  ForEachTile<kFloatTilePanels>(0, in.num_tokens, [&]<int kTokens>(int token, Count<kTokens>) {
    const DType type = matrix.format.type;
    const auto multiply = type == DType::kBF16  ? MultiplyPlain<DType::kBF16, kTokens>
                          : type == DType::kF16 ? MultiplyPlain<DType::kF16, kTokens>
                                                : MultiplyPlain<DType::kF32, kTokens>;
    multiply(weights, in.values + token * cols, cols, out + token * kPanelRows);
  });
}

inline void DequantizeRow(const DequantizeInt4Params& params, int64_t row) {
  static_assert(kLanes <= 8, "a vector must not span two groups");
  // Flipping a signed nibble's top bit adds 8 to it, which the zero point's own flip takes back.
  const uint32_t flip = params.is_signed ? 0x88888888 : 0;
  const uint8_t* packed = params.packed + row * params.packed_stride / 2;
  uint16_t* out = params.out + row * params.out_stride;
  const U32 shifts = reinterpret_cast<U32>(LaneIndices() * 4);
  for (int col = 0, group = 0; col < params.cols; ++group) {
    int zero = 8;
    if (params.zeros != nullptr) {
      const int64_t index = row * params.zero_stride + group;
      zero = (params.zeros[index / 2] ^ flip) >> (index % 2 * 4) & 15;
    }
    uint16_t copies[kLanes];
    for (uint16_t& copy : copies) copy = params.scales[row * params.scale_stride + group];
    const F32 scale = LoadF16(copies);
    for (const int end = Min(col + params.group_size, params.cols); col < end; col += kLanes) {
      uint32_t word = 0;
      std::memcpy(&word, packed + col / 2, kLanes / 2);
      const I32 levels = reinterpret_cast<I32>((word ^ flip) >> shifts & 15) - zero;
      StoreF16(scale * ToFloat(levels), out + col);
    }
  }
}

}  // namespace
}  // namespace nibble::cpu
