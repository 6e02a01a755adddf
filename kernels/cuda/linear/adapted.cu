// The layer's own kernel runs as ever, but leaves plain sums. One more kernel follows it, which has
// two kinds of blocks:
//
//   shrink:  A * in, for one tile, one slice of one part, and a run of the inputs
//   expand:  B times that, for one tile and a run of the outputs; adds the sums and finishes them
//
//   previous kernel | layer ............................ |
//     fetch A and B | shrink | gather the shrunk rows    | expand and finish | next layer
//
// On Hopper it starts early like any kernel of the chain, and the layer signals when the input is
// ready. So only the last step adds to the time. Shrinking blocks have the lower numbers and start
// first, so a block never waits for one that has no room to run.
#include "kernels/cuda/linear/adapted.h"

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/finish.cuh"

namespace nibble::cuda {
namespace {

constexpr int kAdapterWarps = 4;
constexpr int kAdapterThreads = kAdapterWarps * kWarpSize;
// In both products a lane takes 8 neighbouring columns of two rows, and so a warp 32.
constexpr int kWarpCols = 32;
constexpr int kRunCols = kAdapterWarps * kWarpCols;
constexpr int kMaxShrinkSplits = 8;
constexpr int kMinShrinkCols = 512;
// For each SM, as many blocks of each kind as this if there is work for them.
constexpr int kAdapterBlocksPerSm = 4;
// A tile's shrunk rows for one slice of one part: a *fragment*, the first operand of one mma.sync.
constexpr int kFragmentSize = AdapterTile::kRows * kSliceRanks;
static_assert(kFragmentSize == 2 * kAdapterThreads, "a thread adds up one pair of a fragment");

struct AdapterTiling {
  int fragments;  // For each tile.
  int splits;     // Shrinking blocks for each fragment.
  int runs;       // Of kRunCols outputs, in an expanding block.
  int spans;      // Expanding blocks for each tile.
};

// By the whole block.
__device__ void AwaitSignal(const int* signal, int value) {
  if (threadIdx.x == 0) {
    while (AcquireSignal(signal) < value) __nanosleep(200);
  }
  __syncthreads();
}

// What a thread knows of its block's tile. Lane 4g + t has the tile's rows g and g + 8.
template <typename T>
struct TileWork {
  __device__ TileWork(const AdapterParams& p, const AdapterTiling& tiling, int index)
      : tile(p.tiles + index),
        partials(reinterpret_cast<float2*>(p.workspace.partials) +
                 index * tiling.fragments * tiling.splits * kAdapterThreads + threadIdx.x),
        num_shrunk(p.workspace.signals + (index + 1) * AdapterWorkspace::kSignalStride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = threadIdx.x % kWarpSize / 4 + 8 * half;
      const int row = tile->rows[i];
      rows[half] = i < tile->num_rows ? row : -1;
    }
    if (tile->slot < 0) return;
    const uint8_t* slot = p.slots + tile->slot * p.slot_bytes;
    entry = reinterpret_cast<const AdapterEntry*>(slot) + p.entry;
    num_slices = entry->num_slices;
    values = reinterpret_cast<const T*>(slot + entry->offset_bytes);
  }

  const AdapterTile* tile;
  float2* partials;  // [fragment][split][thread], already at this thread's.
  int* num_shrunk;   // Counts the tile's shrinking blocks that have ended.
  int rows[2];       // Negative if there is none.
  const AdapterEntry* entry = nullptr;
  int num_slices = 0;
  const T* values = nullptr;
};

// Columns [begin, end) of the tile's rows times those of a[16][cols], shared among the warps. The
// order of the columns within a product is free, so a lane takes neighbours. The ranks are dealt so
// that lane 4g + t ends with 4t to 4t + 3, which are neighbours in B.
template <typename T>
__device__ Octet MultiplyByA(const Activations& in, const int (&rows)[2], const T* a, int begin,
                             int end) {
  constexpr int kBatch = 4;  // Runs whose loads are in flight together.
  const int lane = threadIdx.x % kWarpSize;
  a += (lane / 8 * 4 + lane / 4 % 2) * in.cols;
  Octet sums = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kBatch * kRunCols) {
    uint4 inputs[kBatch][2] = {};
    uint4 weights[kBatch][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int col = first + i / 2 * kRunCols + threadIdx.x / kWarpSize * kWarpCols + lane % 4 * 8;
      if (col >= end) continue;
      weights[i / 2][i % 2] = __ldg(reinterpret_cast<const uint4*>(a + i % 2 * 2 * in.cols + col));
      if (rows[i % 2] >= 0)
        inputs[i / 2][i % 2] = __ldcg(reinterpret_cast<uint4*>(AddressIn<T>(in, rows[i % 2], col)));
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const auto& [upper, lower] = inputs[i / 2];
      const uint4& w = weights[i / 2][i % 2];
      Mma<T>(sums.values + i % 2 * 4, {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
      Mma<T>(sums.values + i % 2 * 4, {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
    }
  }
  return sums;
}

// Asks L2 for the block's columns of A, and for the index-th of `count` shares of B.
template <typename T>
__device__ void FetchSlice(const JoinedShape& shape, const T* slice, int part, int begin, int end,
                           int index, int count) {
  if (threadIdx.x < kSliceRanks)
    PrefetchToKeep(slice + shape.IndexOfA(part, threadIdx.x) + begin, (end - begin) * sizeof(T));
  const size_t first = shape.IndexOfB(shape.rows * index / count);
  const size_t last = shape.IndexOfB(shape.rows * (index + 1) / count);
  if (threadIdx.x == kWarpSize && first < last)
    PrefetchToKeep(slice + first, (last - first) * sizeof(T));
}

template <typename T>
__device__ void Shrink(const LinearParams& layer, const AdapterParams& p,
                       const AdapterTiling& tiling, int block, float* shared) {
  const int split = block % tiling.splits;
  const int fragment = block / tiling.splits % tiling.fragments;
  const int part = fragment % p.shape.num_parts;
  const int slice = fragment / p.shape.num_parts;
  const TileWork<T> work(p, tiling, block / tiling.splits / tiling.fragments);
  if (slice >= work.num_slices) return;
  const T* values = work.values + slice * p.shape.SliceSize();
  const float scale = work.entry->scales[part];
  const int runs = (p.shape.cols + kRunCols - 1) / kRunCols;
  const int begin = runs * split / tiling.splits * kRunCols;
  const int end = min(runs * (split + 1) / tiling.splits * kRunCols, p.shape.cols);
  if (work.tile == p.tiles || work.tile[-1].slot != work.tile->slot) {
    FetchSlice(p.shape, values, part, begin, end, part * tiling.splits + split,
               p.shape.num_parts * tiling.splits);
  }

  if (layer.input_ready != nullptr) AwaitSignal(layer.input_ready, 1);
  // The norm is ended here, since before that a shrunk row might not fit fp16.
  SquareSum square_sums[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (layer.square_sums != nullptr && work.rows[half] >= 0)
      square_sums[half] = __ldcg(layer.square_sums + work.rows[half]);
  }
  Octet sums = MultiplyByA(p.in, work.rows, values + p.shape.IndexOfA(part, 0), begin, end);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] *= scale * NormFactor(layer, square_sums[i / 2 % 2]);

  sums.Store(shared + threadIdx.x * 8);
  __syncthreads();
  Run<2> pair = {};
#pragma unroll
  for (int warp = 0; warp < kAdapterWarps; ++warp)
    pair = pair + Run<2>::Load(shared + warp * kFragmentSize + threadIdx.x * 2);
  work.partials[(fragment * tiling.splits + split) * kAdapterThreads] = {pair[0], pair[1]};
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence();
  atomicAdd(work.num_shrunk, 1);
}

// Adds up the splits, in a fixed order, of the parts that have outputs in [begin, end).
template <typename T>
__device__ void GatherFragments(const JoinedShape& shape, const TileWork<T>& work, int splits,
                                int begin, int end, uint32_t* fragments) {
  for (int slice = 0; slice < work.num_slices; ++slice) {
    for (int part = shape.PartOf(begin); part <= shape.PartOf(end - 1); ++part) {
      const int fragment = slice * shape.num_parts + part;
      const float2* partials = work.partials + fragment * splits * kAdapterThreads;
      float2 pairs[kMaxShrinkSplits];
#pragma unroll
      for (int i = 0; i < kMaxShrinkSplits; ++i)
        pairs[i] = i < splits ? __ldcg(partials + i * kAdapterThreads) : float2{};
      Run<2> total = {};
#pragma unroll
      for (const float2& pair : pairs) total = total + Run<2>{pair.x, pair.y};
      fragments[fragment * kAdapterThreads + threadIdx.x] = PackPair<T>(total[0], total[1]);
    }
  }
  __syncthreads();
}

// The shrunk rows times B, for the warp's outputs from `first_col` on. They are dealt to four
// products so that lane 4g + t ends with outputs 8t to 8t + 7. Where parts meet, each takes its
// turn with the other parts' weights left out.
template <typename T>
__device__ void MultiplyByB(const JoinedShape& shape, const TileWork<T>& work,
                            const uint32_t* fragments, int first_col, float (&sums)[4][4]) {
  const int lane = threadIdx.x % kWarpSize;
  const int col = min(first_col + lane / 8 * 8, shape.rows - 8) + lane / 4 % 2;
  const int last_part = shape.PartOf(min(first_col + kWarpCols, shape.rows) - 1);
  const T* b = work.values + shape.IndexOfB(col) + lane % 4 * 4;
#pragma unroll 1
  for (int slice = 0; slice < work.num_slices; ++slice, b += shape.SliceSize()) {
    uint2 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i] = __ldg(reinterpret_cast<const uint2*>(b + 2 * i * kSliceRanks));
#pragma unroll 1
    for (int part = shape.PartOf(first_col); part <= last_part; ++part) {
      const uint4 shrunk = reinterpret_cast<const uint4*>(
          fragments)[(slice * shape.num_parts + part) * kWarpSize + lane];
      const uint32_t mask = shape.PartOf(col) == part ? ~0U : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Mma<T>(sums[i], {shrunk.x, shrunk.y, shrunk.z, shrunk.w}, weights[i].x & mask,
               weights[i].y & mask);
      }
    }
  }
}

// Finishes a warp's outputs from `first_col` on, and adds to the lane's `squares` of each row.
template <typename T>
__device__ void FinishRun(const LinearParams& layer, const AdapterParams& p,
                          const TileWork<T>& work, const uint32_t* fragments, int first_col,
                          float (&squares)[2]) {
  const int col = first_col + threadIdx.x % 4 * 8;
  const Finisher<T, 8> finisher(layer, col);
  Octet sums[2];
  typename Finisher<T, 8>::Operands operands[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = work.rows[half];
    if (row < 0 || !finisher.exists()) continue;
    sums[half] = Octet::Load(p.workspace.sums + static_cast<size_t>(row) * p.shape.rows + col);
    operands[half] = finisher.Load(row);
  }
  float addends[4][4] = {};
  MultiplyByB(p.shape, work, fragments, first_col, addends);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = work.rows[half];
    if (row < 0 || !finisher.exists()) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[half][i] += addends[i / 2][2 * half + i % 2];
    squares[half] += finisher.Finish(
        row, sums[half], {operands[half].run, 1, finisher.Destination(row, operands[half].slot)});
  }
}

// One atomic sum for each row and block: one for each warp would queue up in L2.
__device__ void AddBlockSquares(const NormInput& norm, const AdapterTile& tile,
                                const float (&squares)[2]) {
  __shared__ float by_warp[kAdapterWarps][AdapterTile::kRows];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = SumOverLanes(squares[half], 4);
    if (threadIdx.x % 4 == 0)
      by_warp[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize / 4 + 8 * half] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= tile.num_rows) return;
  float total = 0;
#pragma unroll
  for (const auto& warp : by_warp) total += warp[threadIdx.x];
  AddSquares(norm, tile.rows[threadIdx.x], total);
}

template <typename T>
__device__ void Expand(const LinearParams& layer, const AdapterParams& p,
                       const AdapterTiling& tiling, int block, uint32_t* fragments) {
  const TileWork<T> work(p, tiling, block / tiling.spans);
  // The first block waits in any case, so that the kernel cannot end before the layer.
  if (work.tile->num_rows == 0 && block > 0) return;
  const int begin = block % tiling.spans * tiling.runs * kRunCols;
  const int end = min(begin + tiling.runs * kRunCols, p.shape.rows);
  if (work.num_slices > 0) {
    AwaitSignal(work.num_shrunk, work.num_slices * p.shape.num_parts * tiling.splits);
    GatherFragments(p.shape, work, tiling.splits, begin, end, fragments);
  }
  AwaitPredecessor();
  float squares[2] = {};
#pragma unroll 1
  for (int col = begin + threadIdx.x / kWarpSize * kWarpCols; col < end; col += kRunCols)
    FinishRun(layer, p, work, fragments, col, squares);
  if (layer.out.kind == LinearOutput::Kind::kResidual)
    AddBlockSquares(layer.out.residual.norm, *work.tile, squares);
}

template <typename T>
__global__ void __launch_bounds__(kAdapterThreads, 5)
    AdapterKernel(const __grid_constant__ LinearParams layer,
                  const __grid_constant__ AdapterParams p,
                  const __grid_constant__ AdapterTiling tiling) {
  extern __shared__ __align__(16) uint8_t shared[];
  AdmitSuccessor();
  const int block = blockIdx.x;
  const int shrinking = p.num_tiles * tiling.fragments * tiling.splits;
  if (block < shrinking)
    return Shrink<T>(layer, p, tiling, block, reinterpret_cast<float*>(shared));
  Expand<T>(layer, p, tiling, block - shrinking, reinterpret_cast<uint32_t*>(shared));
}

AdapterTiling ChooseAdapterTiling(int num_sms, const AdapterParams& p) {
  const int blocks = std::max(kAdapterBlocksPerSm * num_sms / p.num_tiles, 1);  // For each tile.
  const int fragments = p.max_slices * p.shape.num_parts;
  const int splits =
      std::clamp(std::min(blocks / fragments, p.shape.cols / kMinShrinkCols), 1, kMaxShrinkSplits);
  const int all_runs = (p.shape.rows - 1) / kRunCols + 1;
  const int runs = (all_runs - 1) / blocks + 1;
  return {fragments, splits, runs, (all_runs - 1) / runs + 1};
}

}  // namespace

size_t AdapterWorkspace::NumPartials(const Queue& queue, int max_tiles, int max_slices) {
  const size_t unsplit = max_tiles * max_slices * JoinedShape::kMaxParts;
  return std::max<size_t>(unsplit, kAdapterBlocksPerSm * queue.num_sms) * kFragmentSize;
}

void AdaptedLinear(const Queue& queue, const LinearParams& layer, const AdapterParams& adapters) {
  LinearParams plain = layer;
  plain.out = FloatOutput{adapters.workspace.sums, adapters.shape.rows};
  if (queue.arch == Arch::kHopper) plain.input_ready = adapters.workspace.signals;
  Linear(queue, plain);

  LinearParams rest = plain;
  rest.out = layer.out;
  rest.bias = nullptr;
  const AdapterTiling tiling = ChooseAdapterTiling(queue.num_sms, adapters);
  const Grid grid = {
      .blocks = dim3(adapters.num_tiles * (tiling.fragments * tiling.splits + tiling.spans)),
      .threads = kAdapterThreads,
      .shared_bytes = kFragmentSize * std::max(kAdapterWarps * 4, tiling.fragments * 2)};
  WithType(layer.weights.type,
           [&]<typename T>(T) { Launch(queue, AdapterKernel<T>, grid, rest, adapters, tiling); });
}

}  // namespace nibble::cuda
