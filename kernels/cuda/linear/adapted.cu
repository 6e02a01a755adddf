// The layer's own kernel runs as ever, but leaves plain sums. One more kernel follows it, which has
// two kinds of blocks:
//
//   shrink:  A * in, for one tile, one slice of one part, and a run of the inputs
//   expand:  B times that, for one tile and a run of the outputs; adds the sums and finishes them
//
//   previous kernel | layer ............ |
//     fetch A and B | shrink | expand    | finish | next layer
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
// A tile's shrunk rows for one slice of one part: a *fragment*, the first operand of one mma.sync.
constexpr int kFragmentSize = AdapterTile::kRows * kSliceRanks;
static_assert(kFragmentSize == 2 * kAdapterThreads, "a thread adds up one pair of a fragment");
// Outputs are finished in *passes* of two octets a thread.
constexpr int kPassOctets = 2 * kAdapterThreads;
static_assert(kPassOctets * 8 == AdapterTile::kRows * kRunCols, "a pass holds a full tile's run");
static_assert(kPassOctets * sizeof(uint4) == kAdapterWarps * kFragmentSize * sizeof(float),
              "a shrinking block's warps meet in the same room");

// Blocks for each SM, from sweeps on an H100. With few rows, what counts is that they start while
// the layer still runs; with many, that the last wave is short.
struct BlocksPerSm {
  int shrinking;
  int expanding;
};
constexpr BlocksPerSm kFewRowsBlocks = {4, 4};
constexpr BlocksPerSm kManyRowsBlocks = {12, 24};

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
  constexpr int kBatch = 2;  // Runs whose loads are in flight together.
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
}

// The shrunk rows times B, for the warp's outputs from `first_col` on. They are dealt to four
// products so that lane 4g + t ends with outputs 8t to 8t + 7. Where parts meet, each takes its
// turn with the other parts' weights left out.
template <typename T>
__device__ void MultiplyByB(const JoinedShape& shape, const TileWork<T>& work,
                            const uint4* fragments, int first_col, uint4 (&octets)[2]) {
  const int lane = threadIdx.x % kWarpSize;
  const int col = min(first_col + lane / 8 * 8, shape.rows - 8) + lane / 4 % 2;
  const int last_part = shape.PartOf(min(first_col + kWarpCols, shape.rows) - 1);
  const T* b = work.values + shape.IndexOfB(col) + lane % 4 * 4;
  float sums[4][4] = {};
#pragma unroll 1
  for (int slice = 0; slice < work.num_slices; ++slice, b += shape.SliceSize()) {
    uint2 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i] = __ldg(reinterpret_cast<const uint2*>(b + 2 * i * kSliceRanks));
#pragma unroll 1
    for (int part = shape.PartOf(first_col); part <= last_part; ++part) {
      const uint4 shrunk = fragments[(slice * shape.num_parts + part) * kWarpSize + lane];
      const uint32_t mask = shape.PartOf(col) == part ? ~0U : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Mma<T>(sums[i], {shrunk.x, shrunk.y, shrunk.z, shrunk.w}, weights[i].x & mask,
               weights[i].y & mask);
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](int i) { return PackPair<T>(sums[i][2 * half], sums[i][2 * half + 1]); };
    octets[half] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// Fills addends[row of the tile][width] with the octets of outputs [begin, end).
template <typename T>
__device__ void StageAddends(const JoinedShape& shape, const TileWork<T>& work,
                             const uint4* fragments, int begin, int end, int width,
                             uint4* addends) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int col = begin + threadIdx.x / kWarpSize * kWarpCols; col < end; col += kRunCols) {
    uint4 octets[2];
    MultiplyByB(shape, work, fragments, col, octets);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (work.rows[half] >= 0)
        addends[(lane / 4 + 8 * half) * width + (col - begin) / 8 + lane % 4] = octets[half];
    }
  }
}

template <typename T>
__device__ Octet UnpackOctet(const uint4& packed) {
  const float2 pairs[] = {UnpackPair<T>(packed.x), UnpackPair<T>(packed.y), UnpackPair<T>(packed.z),
                          UnpackPair<T>(packed.w)};
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) octet[i] = i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y;
  return octet;
}

// Finishes outputs [begin, end), a thread taking the same octet of two rows. What comes after the
// wait delays the next layer, so all else is done before it.
template <typename T>
__device__ void FinishPass(const LinearParams& layer, const float* layer_sums,
                           const AdapterTile& tile, int begin, int end, int width,
                           const uint4* addends) {
  const int col = begin + (threadIdx.x & (width - 1)) * 8;
  const Finisher<T, 8> finisher(layer, col);
  typename Finisher<T, 8>::Pending pending[2] = {};
  int rows[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int index = (i * kAdapterThreads + threadIdx.x) >> (__ffs(width) - 1);
    if (index >= tile.num_rows || col >= end) continue;
    rows[i] = tile.rows[index];
    pending[i] = {{}, 1, finisher.Destination(rows[i], finisher.LoadSlot(rows[i]))};
  }
  AwaitPredecessor();
  Octet sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (pending[i].destination == nullptr) continue;
    sums[i] = Octet::Load(layer_sums + static_cast<size_t>(rows[i]) * layer.weights.rows + col);
    pending[i].run = finisher.LoadRun(rows[i]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Octet addend = UnpackOctet<T>(addends[i * kAdapterThreads + threadIdx.x]);
    float squares = finisher.Finish(rows[i], sums[i] + addend, pending[i]);
    if (layer.out.kind != LinearOutput::Kind::kResidual) continue;
    const int lanes = min(width, kWarpSize);  // That share the row.
    squares = SumOverLanes(squares, lanes);
    if ((threadIdx.x & (lanes - 1)) == 0 && pending[i].destination != nullptr)
      AddSquares(layer.out.residual.norm, rows[i], squares);
  }
}

template <typename T>
__device__ void Expand(const LinearParams& layer, const AdapterParams& p,
                       const AdapterTiling& tiling, int block, uint4* shared) {
  const TileWork<T> work(p, tiling, block / tiling.spans);
  const int num_rows = work.tile->num_rows;
  // The first block waits in any case, so that the kernel cannot end before the layer.
  if (num_rows == 0 && block > 0) return;
  uint4* fragments = shared + kPassOctets;
  const int begin = block % tiling.spans * tiling.runs * kRunCols;
  const int end = min(begin + tiling.runs * kRunCols, p.shape.rows);
  if (work.num_slices > 0) {
    AwaitSignal(work.num_shrunk, work.num_slices * p.shape.num_parts * tiling.splits);
    GatherFragments(p.shape, work, tiling.splits, begin, end,
                    reinterpret_cast<uint32_t*>(fragments));
  }
  // In octets. The fewer the rows, the more outputs a pass takes.
  int width = kRunCols / 8;
  while (width < kAdapterThreads && 2 * width * num_rows <= kPassOctets && 8 * width < end - begin)
    width *= 2;
#pragma unroll 1
  for (int first = begin; first < end; first += 8 * width) {
    const int last = min(first + 8 * width, end);
    __syncthreads();
    StageAddends(p.shape, work, fragments, first, last, width, shared);
    __syncthreads();
    FinishPass<T>(layer, p.workspace.sums, *work.tile, first, last, width, shared);
  }
}

// 80 registers: with fewer it spills, and with more, fewer blocks fit beside the layer's.
template <typename T>
__global__ void __launch_bounds__(kAdapterThreads, 6)
    AdapterKernel(const __grid_constant__ LinearParams layer,
                  const __grid_constant__ AdapterParams p, const AdapterTiling tiling) {
  extern __shared__ uint4 shared[];
  AdmitSuccessor();
  const int shrinking = p.num_tiles * tiling.fragments * tiling.splits;
  if (blockIdx.x < shrinking)
    return Shrink<T>(layer, p, tiling, blockIdx.x, reinterpret_cast<float*>(shared));
  Expand<T>(layer, p, tiling, blockIdx.x - shrinking, shared);
}

AdapterTiling ChooseAdapterTiling(int num_sms, int num_rows, const AdapterParams& p) {
  const BlocksPerSm blocks = num_rows <= 256 ? kFewRowsBlocks : kManyRowsBlocks;
  const int fragments = p.max_slices * p.shape.num_parts;
  const int wanted = blocks.shrinking * num_sms / (p.num_tiles * fragments);
  const int splits =
      std::clamp(std::min(wanted, p.shape.cols / kMinShrinkCols), 1, kMaxShrinkSplits);
  const int all_runs = (p.shape.rows - 1) / kRunCols + 1;
  const int runs = (all_runs - 1) / std::max(blocks.expanding * num_sms / p.num_tiles, 1) + 1;
  return {fragments, splits, runs, (all_runs - 1) / runs + 1};
}

}  // namespace

size_t AdapterWorkspace::NumPartials(const Queue& queue, int max_tiles, int max_slices) {
  const size_t unsplit = max_tiles * max_slices * JoinedShape::kMaxParts;
  return std::max<size_t>(unsplit, kManyRowsBlocks.shrinking * queue.num_sms) * kFragmentSize;
}

void AdaptedLinear(const Queue& queue, const LinearParams& layer, const AdapterParams& adapters) {
  LinearParams plain = layer;
  plain.out = FloatOutput{adapters.workspace.sums, adapters.shape.rows};
  if (queue.arch == Arch::kHopper) plain.input_ready = adapters.workspace.signals;
  LinearTiling own = ChooseLinearTiling(queue.arch, queue.num_sms, layer.weights, layer.num_rows);
  // The gap before the layer is longer than without adapters, so L2 has time to fetch more of it.
  if (layer.num_rows <= 64) own.ahead += 4;
  Linear(queue, plain, own);

  LinearParams rest = plain;
  rest.out = layer.out;
  rest.bias = nullptr;
  const AdapterTiling tiling = ChooseAdapterTiling(queue.num_sms, layer.num_rows, adapters);
  const Grid grid = {
      .blocks = dim3(adapters.num_tiles * (tiling.fragments * tiling.splits + tiling.spans)),
      .threads = kAdapterThreads,
      .shared_bytes = kPassOctets * 16 + tiling.fragments * kFragmentSize * 2};
  WithType(layer.weights.type,
           [&]<typename T>(T) { Launch(queue, AdapterKernel<T>, grid, rest, adapters, tiling); });
}

}  // namespace nibble::cuda
