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
  const auto bits_at = [&](unsigned bit, int count) {
    return reinterpret_cast<const uint32_t*>(block)[bit / 32] >> bit % 32 & ((1 << count) - 1);
  };
  int values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = bits_at(layout.BitOffset(row, col + i), layout.LowBits());
  if (layout.bits > layout.LowBits()) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] |= bits_at(layout.HighBitOffset(row, col + i), layout.bits - 4) << 4;
  }
  const bool plain = layout.scaling == Scaling::kPlain;
  float scale = 0;
  float offset = 0;
  int zero = layout.MiddleLevel();
  if (!plain) {
    const unsigned group = layout.GroupIndex(row, col * layout.NumGroups() / kBlockCols);
    const T* factors = reinterpret_cast<const T*>(block + layout.FactorsOffset());
    scale = factors[group];
    if (layout.scaling == Scaling::kOffsets) offset = factors[group + 2];
    if (layout.HasZeros()) zero = block[layout.ZerosOffset() + group];
  }
  Octet weights;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    weights[i] = plain ? UnpackPair<T>(values[i]).x : scale * (values[i] - zero) + offset;
  return weights;
}

// Stores eight columns of the residual, and returns their squares for the norm that they start.
template <typename T>
__device__ float StoreResidual(const ResidualOutput& out, int row, int col, const Octet& values) {
  (values * Octet::Load(out.norm.gain + col)).StoreAs(AddressIn<T>(out.norm.scaled, row, col));
  values.Store(out.residual + static_cast<size_t>(row) * out.norm.scaled.cols + col);
  return values.SumOfSquares();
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
    squares += StoreResidual<T>(p.out, row, col, ReadWeights<T>(p.table, token, col) * p.scale);
  }
  squares = SumOverLanes(squares, kWarpSize);
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) AddSquares(norm, row, squares);
}

__global__ void TurnKernel(const TurnParams p) {
  float2 turn = {1, 0};
  if (threadIdx.x < p.num_frequencies) {
    sincosf(p.positions[blockIdx.x] * p.frequencies[threadIdx.x], &turn.y, &turn.x);
    turn = {turn.x * p.amplitude, turn.y * p.amplitude};
  }
  AwaitPredecessor();
  AdmitSuccessor();
  p.turns[blockIdx.x * blockDim.x + threadIdx.x] = turn;
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads) AddNormalizedKernel(const AddNormalizedParams p) {
  constexpr int kWarps = kRowThreads / kWarpSize;
  __shared__ float warp_squares[kWarps];
  const int row = blockIdx.x;
  const int cols = p.out.norm.scaled.cols;
  const float* sums = p.sums + static_cast<size_t>(row) * cols;
  const float* residual = p.out.residual + static_cast<size_t>(row) * cols;
  AdmitSuccessor();
  AwaitPredecessor();
  float squares = 0;
  for (int col = threadIdx.x * 8; col < cols; col += kRowThreads * 8)
    squares += Octet::Load(sums + col).SumOfSquares();
  squares = SumOverLanes(squares, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) warp_squares[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  const float factor =
      rsqrtf(SumOverLanes(warp_squares[threadIdx.x % kWarps], kWarps) / cols + p.epsilon);

  squares = 0;
  for (int col = threadIdx.x * 8; col < cols; col += kRowThreads * 8) {
    const Octet addend = Octet::Load(sums + col) * factor * Octet::Load(p.gain + col);
    squares += StoreResidual<T>(p.out, row, col, Octet::Load(residual + col) + addend);
  }
  squares = SumOverLanes(squares, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) AddSquares(p.out.norm, row, squares);
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads) GateKernel(const GateParams p) {
  const int row = blockIdx.x;
  const int col = blockIdx.y * kRowThreads + threadIdx.x;
  const int cols = p.out.out.cols;
  AdmitSuccessor();
  AwaitPredecessor();
  if (col >= cols) return;
  const float* gate = p.sums + static_cast<size_t>(row) * 2 * cols + col;
  *AddressIn<T>(p.out.out, row, col) = T(Activate(p.out.activation, gate[0]) * gate[cols]);
}

__global__ void __launch_bounds__(kRowThreads) ReorderKernel(const ReorderParams p) {
  const int row = blockIdx.x;
  const int col = blockIdx.y * kRowThreads + threadIdx.x;
  const int from = p.order[min(col, p.out.cols - 1)];
  AdmitSuccessor();
  AwaitPredecessor();
  if (col < p.out.cols)
    *AddressIn<uint16_t>(p.out, row, col) = *AddressIn<uint16_t>(p.in, row, from);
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
  Launch(queue, TurnKernel, {dim3(params.num_rows), params.num_frequencies + params.num_still},
         params);
}

void AddNormalized(const Queue& queue, const AddNormalizedParams& params) {
  WithType(params.type, [&]<typename T>(T) {
    Launch(queue, AddNormalizedKernel<T>, {dim3(params.num_rows), kRowThreads}, params);
  });
}

void Gate(const Queue& queue, const GateParams& params) {
  const dim3 blocks(params.num_rows, (params.out.out.cols - 1) / kRowThreads + 1);
  WithType(params.type, [&]<typename T>(T) {
    Launch(queue, GateKernel<T>, {blocks, kRowThreads}, params);
  });
}

void ReorderColumns(const Queue& queue, const ReorderParams& params) {
  const dim3 blocks(params.num_rows, (params.out.cols - 1) / kRowThreads + 1);
  Launch(queue, ReorderKernel, {blocks, kRowThreads}, params);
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
