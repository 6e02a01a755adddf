// What attention's forward and backward passes are made of.
//
// A block of four warps owns 64 rows of one head, queries or keys, and steps through the rows of
// the other kind that they meet. Every product is one of two: the dots of its own rows with a
// step's, or a weighted sum of a step's rows. Tiles lie in shared memory as KvTileIndex says, and
// results in registers as kernels/cuda/attention/common.cuh says, be the products made by mma.sync
// or by wgmma. So each pass is written once for all cards.
#pragma once

#include "kernels/cuda/attention/common.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/training/attention.h"
#include "kernels/cuda/wgmma.cuh"

namespace nibble::cuda {

constexpr int kOwnRows = 64;
constexpr int kTileThreads = kOwnRows / kQueriesPerWarp * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kTargetHasWgmma = true;
#else
constexpr bool kTargetHasWgmma = false;
#endif

__host__ __device__ inline int NumOwnTiles(int rows) { return (rows + kOwnRows - 1) / kOwnRows; }

// One head of a sequence, from some row to the sequence's end.
struct HeadRows {
  uint16_t* data;
  int stride;
  int count;
  int dim;
};

struct DenseSequence {
  __device__ DenseSequence(const DenseAttention& attention, int index)
      : start(attention.starts[index]),
        length(attention.starts[index + 1] - start),
        dim(attention.shape.head_dim) {}

  __device__ HeadRows Rows(const Matrix& matrix, int head, int first) const {
    return {matrix.Row(start + first) + head * dim, matrix.row_stride, length - first, dim};
  }

  int start;
  int length;
  int dim;
};

// This lane's row of the block's own, in one half of its results.
__device__ inline int OwnRow(int half) {
  return threadIdx.x / kWarpSize * kQueriesPerWarp + Lane() / 4 + 8 * half;
}

// Where a query's log-sum lies, and its like.
__device__ inline size_t QueryIndex(const DenseAttention& attention, int head, int row) {
  return static_cast<size_t>(head) * attention.num_rows + row;
}

// Heads narrower than kWidth are padded with zeros.
template <int kWidth, Arch kArch>
class AttentionTiles {
 public:
  static constexpr int kDim = kWidth;
  static constexpr bool kWgmma = kArch == Arch::kHopper;
  static constexpr bool kFitsTarget = !kWgmma || kTargetHasWgmma;
  // Two own tiles and two stages of two tiles must fit in shared memory.
  static constexpr int kStepRows = kDim > 128 && !kWgmma ? 16 : 64;
  static constexpr int kOwnBytes = kOwnRows * kDim * 2;
  static constexpr int kStepBytes = kStepRows * kDim * 2;

  using Dots = float[kStepRows / 2];
  using Weights = uint32_t[kStepRows / 16][4];
  using Sums = float[kDim / 2];

  // Starts to copy a tile. Rows past the sequence's end arrive as zeros.
  template <int kRows>
  __device__ static void Fetch(uint32_t tile, const HeadRows& rows) {
    ForMyPieces<kRows>(rows, [&](int offset, const uint16_t* piece, bool exists) {
      CopyAsync(tile + offset, piece, exists);
    });
  }

  // Once this returns, all copies have landed and no warp reads an earlier step's tiles.
  __device__ static void AwaitFetches() {
    CommitCopies();
    AwaitCopies<0>();
    if constexpr (kWgmma) FenceAsyncProxy();
    __syncthreads();
  }

  // `dots` must be zero. Like StartSums, it has its result after Finish.
  __device__ static void StartDots(Dots& dots, uint32_t own, uint32_t step) {
    if constexpr (kWgmma) {
      const uint64_t a = SwizzledOperand(own, 16, kGroupBytes);
      const uint64_t b = SwizzledOperand(step, 16, kGroupBytes);
      PinRegisters(dots);
      WgmmaFence();
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 16) {
        const int offset = KvTileIndex(kDim, 0, dim) / 8;
        Wgmma<nv_bfloat16>(dots, a + offset, b + offset, dim > 0);
      }
      WgmmaCommit();
    } else {
      DotsWithMma(dots, own + threadIdx.x / kWarpSize * 2 * kGroupBytes, step);
    }
  }

  __device__ static void StartSums(Sums& sums, Weights& weights, uint32_t step) {
    if constexpr (kWgmma) {
      const uint64_t b = SwizzledOperand(step, kPanelBytes, kGroupBytes);
#pragma unroll
      for (int i = 0; i < kStepRows / 4; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4]));
      PinRegisters(sums);
      WgmmaFence();
#pragma unroll
      for (int row = 0; row < kStepRows; row += 16) {
        Wgmma<nv_bfloat16, true>(sums, weights[row / 16], b + KvTileIndex(kDim, row, 0) / 8);
      }
      WgmmaCommit();
    } else {
      SumsWithMma(sums, weights, step);
    }
  }

  // Waits for a product, after which kLater others were started.
  template <int kLater = 0, int kCount>
  __device__ static void Finish(float (&results)[kCount]) {
    if constexpr (kWgmma) {
      WgmmaWait<kLater>();
      PinRegisters(results);
    }
  }

  // Writes each half of `sums` times its factor. They pass through an own tile, and so leave in
  // whole lines.
  __device__ static void Store(const Sums& sums, float2 factors, uint8_t* tile,
                               const HeadRows& rows) {
    const int start = KvTileIndex(kDim, OwnRow(0), 0) + Lane() % 4 * 2;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 2) {
      const int half = i / 2 % 2;
      const float factor = half == 0 ? factors.x : factors.y;
      *reinterpret_cast<uint32_t*>(tile + Offset(start, 8 * half, i / 4 * 8)) =
          PackPair<nv_bfloat16>(sums[i] * factor, sums[i + 1] * factor);
    }
    __syncthreads();
    ForMyPieces<kOwnRows>(rows, [&](int offset, uint16_t* piece, bool exists) {
      if (exists) *reinterpret_cast<uint4*>(piece) = *reinterpret_cast<uint4*>(tile + offset);
    });
  }

 private:
  // From one group of 8 rows to the next, and from one panel of 64 dims to the next.
  static constexpr int kGroupBytes = 2 * KvTileIndex(kDim, 8, 0);
  static constexpr int kPanelBytes = 2 * KvTileIndex(kDim, 0, 64);

  // The bytes to what lies `row` rows and `dim` dims, both multiples of 8, past element `start`.
  __device__ static int Offset(int start, int row, int dim) {
    return 2 * (start ^ (dim % 64)) + row / 8 * kGroupBytes + dim / 64 * kPanelBytes;
  }

  // Calls visit(offset in the tile, address in the matrix, whether it exists) for this thread's
  // pieces of 16 bytes. Eight lanes cover a line.
  template <int kRows, typename Visit>
  __device__ static void ForMyPieces(const HeadRows& rows, Visit visit) {
    const int my_row = threadIdx.x / 8;
    const int my_dim = threadIdx.x % 8 * 8;
    const int start = KvTileIndex(kDim, my_row, my_dim);
#pragma unroll
    for (int row = 0; row < kRows; row += kTileThreads / 8) {
      uint16_t* line = rows.data + ((my_row + row) * rows.stride + my_dim);
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 64) {
        const bool is_padding = kDim == 128 && dim > 0 && my_dim + dim >= rows.dim;
        visit(Offset(start, row, dim), line + dim, my_row + row < rows.count && !is_padding);
      }
    }
  }

  __device__ static void DotsWithMma(Dots& dots, uint32_t warp_rows, uint32_t step) {
    const int a_start = KvTileIndex(kDim, Lane() % 16, Lane() / 16 * 8);
    const int b_start = KvTileIndex(kDim, Lane() / 16 * 8 + Lane() % 8, Lane() & 8);
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      uint32_t a[4];
      LoadMatrices(a, warp_rows + Offset(a_start, 0, dim));
#pragma unroll
      for (int row = 0; row < kStepRows; row += 16) {
        uint32_t b[4];
        LoadMatrices(b, step + Offset(b_start, row, dim));
        AddProduct(dots + row / 2, a, b);
      }
    }
  }

  __device__ static void SumsWithMma(Sums& sums, const Weights& weights, uint32_t step) {
    const int start = KvTileIndex(kDim, Lane() % 16, Lane() / 16 * 8);
#pragma unroll
    for (int row = 0; row < kStepRows; row += 16) {
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 16) {
        uint32_t b[4];
        LoadMatricesTransposed(b, step + Offset(start, row, dim));
        AddProduct(sums + dim / 2, weights[row / 16], b);
      }
    }
  }

  // Of two fragments of 16 x 16.
  __device__ static void AddProduct(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    Mma<nv_bfloat16>(sums, a, b[0], b[1]);
    Mma<nv_bfloat16>(sums + 4, a, b[2], b[3]);
  }
};

// Calls `visit` with the AttentionTiles for a shape. Heads of 96 run as heads of 128.
template <typename Visit>
void WithAttentionTiles(const Queue& queue, const AttentionShape& shape, Visit visit) {
  CheckAttentionShape(shape);
  const auto with_width = [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (queue.arch == Arch::kHopper) return visit(AttentionTiles<kWidth, Arch::kHopper>{});
    visit(AttentionTiles<kWidth, Arch::kPortable>{});
  };
  if (shape.head_dim == 64) return with_width(Int<64>{});
  if (shape.head_dim == 256) return with_width(Int<256>{});
  with_width(Int<128>{});
}

}  // namespace nibble::cuda
