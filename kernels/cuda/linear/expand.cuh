// Turns a strip of packed weights in shared memory into 16-bit tensor-core operands in registers.
#pragma once

#include "kernels/cuda/linear/packed_matrix.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

// A block is multiplied in four quarters of 32 columns, each two tensor-core steps.
constexpr int kQuarters = 4;
using QuarterWeights = uint32_t[2][4];

// Calls `visit` with std::integral_constant copies of the layout's bits and groups.
template <typename Visit>
void WithLayout(const BlockLayout& layout, Visit visit) {
  using std::integral_constant;
  if (layout.bits == 16) return visit(integral_constant<int, 16>{}, integral_constant<int, 0>{});
  if (layout.bits == 8) return visit(integral_constant<int, 8>{}, integral_constant<int, 4>{});
  if (layout.groups == 4) return visit(integral_constant<int, 4>{}, integral_constant<int, 4>{});
  return visit(integral_constant<int, 4>{}, integral_constant<int, 1>{});
}

// One lane's view of one strip. `quarter` must be known at compile time.
template <typename T, int kBits, int kGroups>
class Strip {
 public:
  static constexpr int kBlockBytes = BlockLayout{kBits, kGroups}.Bytes();

  __device__ Strip(const uint8_t* block, int strip, int lane) {
    constexpr BlockLayout kLayout = {kBits, kGroups};
    pieces_ = reinterpret_cast<const Piece*>(block + strip * kLayout.StripBytes()) + lane;
    const int row_pair = strip * 8 + lane / 4;
    const uint8_t* scales = block + kLayout.ScalesOffset();
    const uint8_t* zeros = block + kLayout.ZerosOffset();
    if constexpr (kGroups == 1) {
      scales_.x = reinterpret_cast<const uint32_t*>(scales)[row_pair];
      zeros_.x = reinterpret_cast<const uint16_t*>(zeros)[row_pair];
    } else if constexpr (kGroups == 4) {
      scales_ = reinterpret_cast<const uint4*>(scales)[row_pair];
      zeros_ = reinterpret_cast<const uint2*>(zeros)[row_pair];
    }
  }

  // The scales of the lane's two rows, in a block with one group.
  __device__ float2 Scales() const { return UnpackPair<T>(scales_.x); }

  // Unless kScaled, 4-bit weights come as level - zero, and the caller applies Scales.
  template <bool kScaled = true>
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
      const int group = quarter * kGroups / kQuarters;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4;
        const int reg = i % 4;
        if constexpr (kBits == 4) {
          out[step][reg] = FromNibbles<kScaled>(step == 0 ? piece.x : piece.y, reg, group);
        } else {
          out[step][reg] = FromBytes(Word(piece, step * 2 + reg / 2), reg % 2, group);
        }
      }
    }
  }

 private:
  using Piece = std::conditional_t<kBits == 4, uint2, uint4>;
  using Pair = std::conditional_t<kIsHalf<T>, half2, nv_bfloat162>;

  // 1024 in fp16 and 128 in bf16: the last bit of either is worth 1, so OR-ing a level into the
  // mantissa adds it. Subtracting the zero point, made the same way, is then exact.
  static constexpr uint32_t kMagic = kIsHalf<T> ? 0x64006400 : 0x43004300;

  __device__ static uint32_t Word(const uint4& words, int i) {
    return i == 0 ? words.x : (i == 1 ? words.y : (i == 2 ? words.z : words.w));
  }

  // `upper` selects the lane's second row.
  template <bool kScaled>
  __device__ uint32_t Rescale(uint32_t levels, int upper, int group) const {
    const int byte = group % 2 * 2 + upper;
    const uint32_t zero =
        __byte_perm(group < 2 ? zeros_.x : zeros_.y, kMagic, 0x5050 + byte * 0x101);
    const uint32_t scales = Word(scales_, group);
    const Pair& both = reinterpret_cast<const Pair&>(scales);
    const Pair scale = upper ? Pair(both.y, both.y) : Pair(both.x, both.x);
    Pair weights =
        __hsub2(reinterpret_cast<const Pair&>(levels), reinterpret_cast<const Pair&>(zero));
    if (kScaled) weights = __hmul2(weights, scale);
    return reinterpret_cast<const uint32_t&>(weights);
  }

  template <bool kScaled>
  __device__ uint32_t FromNibbles(uint32_t word, int reg, int group) const {
    uint32_t levels;  // (word >> 4 reg & mask) | magic, which the compiler would do in two steps.
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"
        : "=r"(levels)
        : "r"(word >> reg * 4), "n"(kMagic));
    return Rescale<kScaled>(levels, reg % 2, group);
  }

  __device__ uint32_t FromBytes(uint32_t word, int upper, int group) const {
    if constexpr (kIsHalf<T>) {
      return Rescale<true>(__byte_perm(word, kMagic, upper ? 0x5352 : 0x5150), upper, group);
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
  uint4 scales_;
  uint2 zeros_;
};

}  // namespace nibble::cuda
