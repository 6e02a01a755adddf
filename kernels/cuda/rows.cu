#include "kernels/cuda/rows.h"

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/finish.cuh"

namespace nibble::cuda {
namespace {

constexpr int kRowThreads = 512;

template <typename T>
__device__ Octet ReadWeights(const PackedMatrix& matrix, unsigned row, unsigned col) {
  const BlockLayout layout = matrix.layout;
  const uint8_t* block = matrix.data + matrix.BlockOffset(row / kTileRows, col / kBlockCols);
  row %= kTileRows;
  col %= kBlockCols;
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const unsigned bit = layout.BitOffset(row, col + i);
    words[i] = reinterpret_cast<const uint32_t*>(block)[bit / 32] >> bit % 32;
  }
  float scale = 0;
  int zero = 0;
  if (layout.groups != 0) {
    const unsigned group = layout.GroupIndex(row, col * layout.groups / kBlockCols);
    scale = reinterpret_cast<const T*>(block + layout.ScalesOffset())[group];
    zero = block[layout.ZerosOffset() + group];
  }
  Octet weights;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int value = words[i] & ((1 << layout.bits) - 1);
    weights[i] = layout.groups != 0 ? scale * (value - zero) : UnpackPair<T>(value).x;
  }
  return weights;
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads) EmbedKernel(const EmbedParams p) {
  const int row = blockIdx.x;
  const NormInput& norm = p.out.norm;
  int token = p.tokens[row];
  AwaitPredecessor();
  AdmitSuccessor();
  if (token < 0) token = max(p.sampled[-1 - token], 0);
  for (int i = threadIdx.x; i < p.num_norms; i += kRowThreads) {
    norm.square_sums[i * p.norm_stride + row] = 0;
  }
  float squares = 0;
  for (int col = threadIdx.x * 8; col < p.table.cols; col += kRowThreads * 8) {
    const Octet gain = Octet::Load(norm.gain + col);
    const Octet values = ReadWeights<T>(p.table, token, col);
    values.Store(p.out.residual + static_cast<size_t>(row) * p.table.cols + col);
    (values * gain).StoreAs(AddressIn<T>(norm.scaled, row, col));
    squares += values.SumOfSquares();
  }
  squares = SumOverLanes(squares, kWarpSize);
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) AddSquares(norm, row, squares);
}

__global__ void TurnKernel(const TurnParams p) {
  float2 turn;
  sincosf(p.positions[blockIdx.x] * p.frequencies[threadIdx.x], &turn.y, &turn.x);
  AwaitPredecessor();
  AdmitSuccessor();
  p.turns[blockIdx.x * p.num_frequencies + threadIdx.x] = turn;
}

// A warp takes one head of one row, a lane eight of its dims.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) HeadNormKernel(const HeadNormParams p) {
  const int head_dim = p.out.cache.head_dim;
  const int all_heads = p.out.num_heads + 2 * p.out.cache.num_kv_heads;
  const int row = blockIdx.x;
  const int head = (blockIdx.y * kRowThreads + threadIdx.x) / kWarpSize;
  const int dim = threadIdx.x % kWarpSize * 8;
  const bool exists = head < all_heads && dim < head_dim;
  AwaitPredecessor();
  AdmitSuccessor();
  Octet sums = {};
  if (exists)
    sums = Octet::Load(p.sums + (static_cast<size_t>(row) * all_heads + head) * head_dim + dim);
  const float factor = rsqrtf(SumOverLanes(sums.SumOfSquares(), kWarpSize) / head_dim + p.epsilon);
  if (!exists) return;
  const HeadPlace place = {head, dim};
  if (place.Turns(p.out)) {
    const Octet gain = Octet::Load((head < p.out.num_heads ? p.query_gain : p.key_gain) + dim);
    sums = (sums * factor * gain).Turned(place.LoadTurns<8>(p.out, row));
  }
  if (void* to = place.Address<T>(p.out, row, p.out.slots[row])) place.Store<T>(p.out, sums, to);
}

// A thread moves the same 16 bytes of each row in turn, so no row is overwritten before it has
// moved. The decoding rows, which are the many, lead the step and stay where they are.
__global__ void __launch_bounds__(kRowThreads) KeepRowsKernel(const KeepRowsParams p) {
  const int piece = blockIdx.x * kRowThreads + threadIdx.x;
  const bool in_residual = blockIdx.y == 0;
  const int pieces = in_residual ? p.residual_cols / 4 : p.activations.cols / 8;
  const auto at = [&](int row) -> uint4& {
    if (in_residual)
      return reinterpret_cast<uint4*>(p.residual)[static_cast<size_t>(row) * pieces + piece];
    return static_cast<uint4*>(p.activations.data)[p.activations.Index(row, piece * 8) / 8];
  };
  AwaitPredecessor();
  AdmitSuccessor();
  if (piece >= pieces) return;
  for (int row = 0; row < p.num_rows; ++row) {
    if (p.rows[row] != row) at(row) = at(p.rows[row]);
  }
}

}  // namespace

void Embed(const Queue& queue, const EmbedParams& params) {
  WithType(params.table.type, [&]<typename T>(T) {
    Launch(queue, EmbedKernel<T>, {dim3(params.num_rows), kRowThreads}, params);
  });
}

void ComputeTurns(const Queue& queue, const TurnParams& params) {
  Launch(queue, TurnKernel, {dim3(params.num_rows), params.num_frequencies}, params);
}

void NormalizeHeads(const Queue& queue, const HeadNormParams& params) {
  const int all_heads = params.out.num_heads + 2 * params.out.cache.num_kv_heads;
  const dim3 blocks(params.num_rows, (all_heads * kWarpSize - 1) / kRowThreads + 1);
  WithType(params.type, [&]<typename T>(T) {
    Launch(queue, HeadNormKernel<T>, {blocks, kRowThreads}, params);
  });
}

void KeepRows(const Queue& queue, const KeepRowsParams& params) {
  const int pieces = std::max(params.residual_cols / 4, params.activations.cols / 8);
  Launch(queue, KeepRowsKernel, {dim3((pieces - 1) / kRowThreads + 1, 2), kRowThreads}, params);
}

}  // namespace nibble::cuda
