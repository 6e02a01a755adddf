#include "kernels/cuda/training/expand.h"

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/expand.cuh"

namespace nibble::cuda {
namespace {

constexpr int kStripsPerBlock = kTileRows / kStripRows;
constexpr int kTailThreads = 256;

// A warp takes one strip. It leaves the tensor cores' order through shared memory, so that rows are
// written 16 bytes a lane.
template <typename T, typename L>
__global__ void __launch_bounds__(kStripsPerBlock* kWarpSize) ExpandKernel(const ExpandParams p) {
  // Even rows come first, and four words of padding spread them over the banks.
  constexpr int kRowWords = kBlockCols / 2 + 4;
  __shared__ __align__(16) uint32_t staged[kStripsPerBlock][2][kStripRows / 2][kRowWords];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const size_t block = p.weights.BlockOffset(p.first_row / kTileRows + blockIdx.y, blockIdx.x);
  const Strip<T, L> strip(p.weights.data + block, warp, lane);
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    QuarterWeights pairs;
    strip.Expand(quarter, pairs);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t pair = pairs[i / 4][i % 4];
      if constexpr (kIsHalf<T>) {
        const float2 wide = UnpackPair<T>(pair);
        pair = PackPair<nv_bfloat16>(wide.x, wide.y);
      }
      staged[warp][i % 2][lane / 4][quarter * 16 + i / 2 * 4 + lane % 4] = pair;
    }
  }
  __syncwarp();
  AwaitPredecessor();

  const int col = blockIdx.x * kBlockCols + lane % 16 * 8;
  if (col >= p.weights.cols) return;
#pragma unroll
  for (int pair = 0; pair < kStripRows / 2; ++pair) {
    const int row = blockIdx.y * kTileRows + warp * kStripRows + pair * 2 + lane / 16;
    if (row >= p.num_rows) return;
    const uint32_t* octet = &staged[warp][lane / 16][pair][lane % 16 * 4];
    uint16_t* out = p.out.Row(p.row_map == nullptr ? row : p.row_map[row]);
    if (p.col_map == nullptr) {
      *reinterpret_cast<uint4*>(out + col) = *reinterpret_cast<const uint4*>(octet);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < 8; ++i) out[p.col_map[col + i]] = octet[i / 2] >> i % 2 * 16;
  }
}

// The element of a tail that a thread stands for: of A in the grid's first row, else of B.
struct TailElement {
  __device__ explicit TailElement(const AdapterBlocks& adapter)
      : index(blockIdx.x * kTailThreads + threadIdx.x), in_a(blockIdx.y == 0) {
    const int width = in_a ? adapter.cols : adapter.tail;
    row = index / width;
    col = index % width;
    exists = row < (in_a ? adapter.tail : adapter.rows);
#pragma unroll
    for (int i = 0; i < AdapterBlocks::kMaxBlocks; ++i) {
      const AdapterBlocks::Block& block = adapter.blocks[i];
      const unsigned rank = (in_a ? row : col) - block.first_rank;
      const unsigned own_row = row - block.first_row;
      if (rank >= block.rank || (!in_a && own_row >= block.num_rows)) continue;
      has_value = true;
      value = in_a ? block.a + size_t{rank} * width + col
                   : block.b + size_t{own_row} * block.rank + rank;
      scale = in_a ? 1 : block.scale;
    }
  }

  int index;
  bool in_a;
  int row;
  int col;
  bool exists;
  bool has_value = false;
  size_t value = 0;  // The element is values[value] * scale.
  float scale = 0;
};

__global__ void __launch_bounds__(kTailThreads)
    PlaceKernel(const AdapterBlocks adapter, const float* values, const Matrix out) {
  const TailElement at(adapter);
  AwaitPredecessor();
  if (!at.exists) return;
  const Matrix tail = at.in_a ? out.From(adapter.rows, 0) : out.From(0, adapter.cols);
  tail.Row(at.row)[at.col] =
      PackPair<nv_bfloat16>(at.has_value ? values[at.value] * at.scale : 0, 0);
}

__global__ void __launch_bounds__(kTailThreads)
    CollectKernel(const AdapterBlocks adapter, const float* of_a, const float* of_b,
                  float* gradients) {
  const TailElement at(adapter);
  AwaitPredecessor();
  if (at.has_value) gradients[at.value] += (at.in_a ? of_a : of_b)[at.index] * at.scale;
}

Grid TailGrid(const AdapterBlocks& adapter) {
  const int elements = std::max(adapter.rows, adapter.cols) * adapter.tail;
  return {dim3((elements - 1) / kTailThreads + 1, 2), kTailThreads};
}

}  // namespace

void ExpandWeights(const Queue& queue, const ExpandParams& params) {
  const dim3 blocks(params.weights.BlocksPerTile(), (params.num_rows - 1) / kTileRows + 1);
  WithType(params.weights.type, [&]<typename T>(T) {
    WithLayout(params.weights.layout, [&]<typename L>(L) {
      Launch(queue, ExpandKernel<T, L>, {blocks, kStripsPerBlock * kWarpSize}, params);
    });
  });
}

void PlaceAdapter(const Queue& queue, const AdapterBlocks& adapter, const float* values,
                  const Matrix& out) {
  Launch(queue, PlaceKernel, TailGrid(adapter), adapter, values, out);
}

void CollectGradients(const Queue& queue, const AdapterBlocks& adapter, const float* of_a,
                      const float* of_b, float* gradients) {
  Launch(queue, CollectKernel, TailGrid(adapter), adapter, of_a, of_b, gradients);
}

}  // namespace nibble::cuda
