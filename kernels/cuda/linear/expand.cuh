// Turns a strip of packed weights in shared memory into 16-bit tensor-core operands in registers.
#pragma once

#include "kernels/cuda/linear/packed_matrix.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

// A block is multiplied in four quarters of 32 columns, each two tensor-core steps.
constexpr int kQuarters = 4;
using QuarterWeights = uint32_t[2][4];

template <int kBits, Scaling kScaling>
struct Layout {
  static constexpr BlockLayout kValue = {kBits, kScaling};
};

// Calls `visit` with the Layout type that stands for `layout`.
template <typename Visit>
void WithLayout(const BlockLayout& layout, Visit visit) {
  const auto is = [&]<typename L>(L tag) { return layout == L::kValue && (visit(tag), true); };
  if (is(Layout<4, Scaling::kWide>{}) || is(Layout<4, Scaling::kZeros>{}) ||
      is(Layout<4, Scaling::kOffsets>{}) || is(Layout<5, Scaling::kOffsets>{}) ||
      is(Layout<6, Scaling::kFine>{}) || is(Layout<8, Scaling::kZeros>{}) ||
      is(Layout<16, Scaling::kPlain>{})) {
    return;
  }
  throw std::logic_error("no linear kernel has this layout");
}

// One lane's view of one strip. `quarter` must be known at compile time.
template <typename T, typename L>
class Strip {
 public:
  static constexpr int kBits = L::kValue.bits;
  static constexpr Scaling kScaling = L::kValue.scaling;
  static constexpr int kBlockBytes = L::kValue.Bytes();

  __device__ Strip(const uint8_t* block, int strip, int lane) {
    constexpr BlockLayout kLayout = L::kValue;
    const uint8_t* values = block + strip * kLayout.StripBytes();
    pieces_ = reinterpret_cast<const Piece*>(values) + lane;
    high_bits_ = reinterpret_cast<const uint32_t*>(values + kLayout.HighBitsOffset()) + lane;
    const int row_pair = strip * 8 + lane / 4;
    const uint8_t* factors = block + kLayout.FactorsOffset();
    const uint8_t* zeros = block + kLayout.ZerosOffset();
    factors_ = reinterpret_cast<const uint2*>(factors) + row_pair;
    if constexpr (kScaling == Scaling::kWide) {
      scales_.x = reinterpret_cast<const uint32_t*>(factors)[row_pair];
      zeros_.x = reinterpret_cast<const uint16_t*>(zeros)[row_pair];
    } else if constexpr (kScaling == Scaling::kZeros) {
      scales_ = reinterpret_cast<const uint4*>(factors)[row_pair];
      zeros_ = reinterpret_cast<const uint2*>(zeros)[row_pair];
    }
  }

  __device__ void Expand(int quarter, QuarterWeights& out) const {
    if constexpr (kBits == 16) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 piece = pieces_[(quarter * 2 + step) * kWarpSize];
#pragma unroll
        for (int reg = 0; reg < 4; ++reg) out[step][reg] = Word(piece, reg);
      }
    } else {
      // One load for each quarter: given two at once, ptxas expands both and runs out of registers.
      const Piece piece = pieces_[quarter * kWarpSize];
      const int group = kScaling == Scaling::kWide ? 0 : quarter;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4;
        const int reg = i % 4;
        if constexpr (kBits == 8) {
          out[step][reg] = FromBytes(Word(piece, step * 2 + reg / 2), reg % 2, group);
        } else {
          const uint32_t levels = Lift(step == 0 ? piece.x : piece.y, quarter * 2 + step, reg);
          out[step][reg] = kScaling == Scaling::kWide || kScaling == Scaling::kZeros
                               ? FromZero(levels, reg % 2, group)
                               : FromMiddle(levels, reg % 2, quarter, step);
        }
      }
    }
  }

  // With Scaling::kWide there is a cheaper way: multiply by these, and then the sums by SumScales.
  // A nibble in the low byte of a float is a subnormal, which a mask alone extracts from either
  // half of the byte; one multiply-add makes it normal and takes off the zero point.
  __device__ void ExpandUnscaled(int quarter, QuarterWeights& out) const {
    const Piece piece = pieces_[quarter * kWarpSize];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int upper = i % 2;
      const uint32_t word = (i < 4 ? piece.x : piece.y) >> (i % 4 / 2 * 8);
      const uint32_t zero = __byte_perm(zeros_.x, 0, upper ? 0x4141 : 0x4040);
      const Pair shift = __hmul2(AsPair(zero), AsPair(kLargest | 0x80008000));
      // The second row's nibbles count 16 times as much.
      const uint32_t factor = upper ? kLargest - (kIsHalf<T> ? 0x10001000 : 0x02000200) : kLargest;
      out[i / 4][i % 4] =
          AsWord(__hfma2(AsPair(word & (upper ? 0x00F000F0 : 0x000F000F)), AsPair(factor), shift));
    }
  }

  // Of the lane's two rows. The sums still lack kUnscaledGain.
  __device__ float2 SumScales() const { return UnpackPair<T>(scales_.x); }
  static constexpr float kUnscaledGain = kIsHalf<T> ? 0x1p9F : 0x1p6F;

 private:
  using Piece = std::conditional_t<(kBits < 8), uint2, uint4>;
  using Pair = std::conditional_t<kIsHalf<T>, half2, nv_bfloat162>;

  // 1024 in fp16 and 128 in bf16: the last bit of either is worth 1, so OR-ing a level into the
  // mantissa adds it. Subtracting the zero point, made the same way, is then exact.
  static constexpr uint32_t kMagic = kIsHalf<T> ? 0x64006400 : 0x43004300;
  // The largest powers of two: 2^15 and 2^127. The smallest are 2^-24 and 2^-133.
  static constexpr uint32_t kLargest = kIsHalf<T> ? 0x78007800 : 0x7F007F00;

  __device__ static uint32_t Word(const uint4& words, int i) {
    return i == 0 ? words.x : (i == 1 ? words.y : (i == 2 ? words.z : words.w));
  }
  __device__ static Pair AsPair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  __device__ static uint32_t AsWord(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  // `upper` selects the lane's second row, here and below.
  __device__ static Pair OfRow(uint32_t factors, int upper) {
    const Pair both = AsPair(factors);
    return upper ? Pair(both.y, both.y) : Pair(both.x, both.x);
  }

  // kMagic plus the two levels of register `reg` in the block's `step`-th 16 columns.
  __device__ uint32_t Lift(uint32_t nibbles, int step, int reg) const {
    if constexpr (kBits == 4) {
      uint32_t levels;  // (word >> 4 reg & mask) | magic, which the compiler would do in two steps.
      asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"
          : "=r"(levels)
          : "r"(nibbles >> reg * 4), "n"(kMagic));
      return levels;
    } else {
      const int at = (step * 2 + reg % 2) * (kBits - 4);
      const uint32_t word = high_bits_[at / 8 * kWarpSize];
      const uint32_t high = at % 8 < 4 ? word << (4 - at % 8) : word >> (at % 8 - 4);
      const uint32_t bytes =
          (nibbles >> reg % 2 * 4 & 0x0F0F0F0F) | (high & (kBits == 5 ? 0x10101010 : 0x30303030));
      return __byte_perm(bytes, kMagic, reg < 2 ? 0x5250 : 0x5351);
    }
  }

  __device__ uint32_t FromZero(uint32_t levels, int upper, int group) const {
    const int byte = group % 2 * 2 + upper;
    const uint32_t zero =
        __byte_perm(group < 2 ? zeros_.x : zeros_.y, kMagic, 0x5050 + byte * 0x101);
    return AsWord(
        __hmul2(__hsub2(AsPair(levels), AsPair(zero)), OfRow(Word(scales_, group), upper)));
  }

  __device__ uint32_t FromMiddle(uint32_t levels, int upper, int quarter, int step) const {
    const uint2 factors = factors_[quarter * (kTileRows / 2)];
    const Pair centred = __hsub2(AsPair(levels), AsPair(kMagic + (0x10001 << (kBits - 1))));
    if constexpr (kScaling == Scaling::kFine) {
      return AsWord(__hmul2(centred, OfRow(step == 0 ? factors.x : factors.y, upper)));
    } else {
      return AsWord(__hfma2(centred, OfRow(factors.x, upper), OfRow(factors.y, upper)));
    }
  }

  __device__ uint32_t FromBytes(uint32_t word, int upper, int group) const {
    if constexpr (kIsHalf<T>) {
      return FromZero(__byte_perm(word, kMagic, upper ? 0x5352 : 0x5150), upper, group);
    } else {
      // A byte does not fit bf16's mantissa, so the same trick is played in fp32 with 2^23.
      const auto lifted = [](uint32_t bytes, int byte) {
        return __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7440 + byte));
      };
      const float zero = lifted(group < 2 ? zeros_.x : zeros_.y, group % 2 * 2 + upper);
      const float2 scales = UnpackPair<T>(Word(scales_, group));
      const float scale = upper ? scales.y : scales.x;
      return PackPair<T>((lifted(word, upper * 2) - zero) * scale,
                         (lifted(word, upper * 2 + 1) - zero) * scale);
    }
  }

  const Piece* pieces_;
  const uint32_t* high_bits_;
  const uint2* factors_;  // Without zero points.
  uint4 scales_;          // With them.
  uint2 zeros_;
};

}  // namespace nibble::cuda
