#include "kernels/cuda/training/layers.h"

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/finish.cuh"

namespace nibble::cuda {
namespace {

constexpr int kMaxThreads = 256;

__device__ Octet LoadOctet(const Matrix& matrix, int row, int col) {
  const uint4 bits = *reinterpret_cast<const uint4*>(matrix.Row(row) + col);
  const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
  Octet values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = UnpackPair<nv_bfloat16>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
  return values;
}

__device__ void StoreOctet(const Matrix& matrix, int row, int col, const Octet& values) {
  values.StoreAs(reinterpret_cast<nv_bfloat16*>(matrix.Row(row) + col));
}

__device__ float2 SumOverBlock(float2 sums) {
  __shared__ float2 by_warp[kMaxThreads / kWarpSize];
  sums = {SumOverLanes(sums.x, kWarpSize), SumOverLanes(sums.y, kWarpSize)};
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = sums;
  __syncthreads();
  sums = {0, 0};
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp)
    sums = {sums.x + by_warp[warp].x, sums.y + by_warp[warp].y};
  return sums;
}

// A block of either norm kernel takes one run, and reads it twice: the second time from the cache.
struct NormRun {
  __device__ Octet Input(int col) const {
    Octet values = {};
    if (norm.in.data != nullptr) values = LoadOctet(norm.in, row, first_col + col);
    return norm.residual == nullptr ? values : values + Octet::Load(norm.residual + start + col);
  }

  const DenseNorm& norm;
  int row = blockIdx.x;
  int first_col = blockIdx.y * norm.width;
  size_t start = static_cast<size_t>(row) * norm.width;  // In a dense array.
};

__global__ void __launch_bounds__(kMaxThreads)
    NormForwardKernel(const __grid_constant__ DenseNorm norm, const Matrix out, float* sum) {
  const NormRun run = {norm};
  AwaitPredecessor();
  float squares = 0;
  for (int col = threadIdx.x * 8; col < norm.width; col += blockDim.x * 8)
    squares += run.Input(col).SumOfSquares();
  const float factor = rsqrtf(SumOverBlock({squares, 0}).x / norm.width + norm.epsilon);
  for (int col = threadIdx.x * 8; col < norm.width; col += blockDim.x * 8) {
    const Octet input = run.Input(col);
    if (sum != nullptr) input.Store(sum + run.start + col);
    StoreOctet(out, run.row, run.first_col + col, input * factor * Octet::Load(norm.gain + col));
  }
}

// With g the gradient times the gain and r the factor: r * (g - x * r^2 * mean(g * x)).
__global__ void __launch_bounds__(kMaxThreads)
    NormBackwardKernel(const __grid_constant__ DenseNorm norm, const Matrix gradient,
                       const Matrix result, float* total) {
  const NormRun run = {norm};
  const auto gained = [&](int col) {
    return LoadOctet(gradient, run.row, run.first_col + col) * Octet::Load(norm.gain + col);
  };
  AwaitPredecessor();
  float2 sums = {0, 0};
  for (int col = threadIdx.x * 8; col < norm.width; col += blockDim.x * 8) {
    const Octet input = run.Input(col);
    const Octet products = input * gained(col);
    sums.x += input.SumOfSquares();
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.y += products[i];
  }
  sums = SumOverBlock(sums);
  const float factor = rsqrtf(sums.x / norm.width + norm.epsilon);
  const float along_input = -factor * factor * sums.y / norm.width;
  for (int col = threadIdx.x * 8; col < norm.width; col += blockDim.x * 8) {
    Octet values = (gained(col) + run.Input(col) * along_input) * factor;
    if (total != nullptr) {
      values = values + Octet::Load(total + run.start + col);
      values.Store(total + run.start + col);
    }
    StoreOctet(result, run.row, run.first_col + col, values);
  }
}

// A thread takes kCount neighbouring pairs of one head.
template <int kCount>
__global__ void __launch_bounds__(kMaxThreads) RotateKernel(const DenseRotation p) {
  struct alignas(2 * kCount) Values {
    nv_bfloat16 at[kCount];
  };
  const int row = blockIdx.x;
  const int index = (blockIdx.y * kMaxThreads + threadIdx.x) * kCount;
  const int head = index / p.num_pairs;
  const int pair = index % p.num_pairs;
  AwaitPredecessor();
  if (head >= p.num_heads) return;
  auto* lows = reinterpret_cast<Values*>(p.heads.Row(row) + head * p.head_dim + pair);
  Values* highs = lows + p.num_pairs / kCount;
  Values low = *lows;
  Values high = *highs;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float2 turn = p.turns[row * (p.head_dim / 2) + pair + i];
    const float sine = p.back ? -turn.y : turn.y;
    const float x = low.at[i];
    const float y = high.at[i];
    low.at[i] = x * turn.x - y * sine;
    high.at[i] = y * turn.x + x * sine;
  }
  *lows = low;
  *highs = high;
}

// Runs `visit(row, col)` for every eighth column.
template <typename Visit>
__global__ void __launch_bounds__(kMaxThreads) OctetKernel(int width, const Visit visit) {
  const int col = (blockIdx.y * kMaxThreads + threadIdx.x) * 8;
  AwaitPredecessor();
  if (col < width) visit(blockIdx.x, col);
}

template <typename Visit>
void ForEachOctet(const Queue& queue, int num_rows, int width, const Visit& visit) {
  const dim3 blocks(num_rows, (width / 8 - 1) / kMaxThreads + 1);
  Launch(queue, OctetKernel<Visit>, {blocks, kMaxThreads}, width, visit);
}

struct GateOctet {
  __device__ void operator()(int row, int col) const {
    Octet values = LoadOctet(gate.in, row, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = Activate(gate.activation, values[i]);
    StoreOctet(out, row, col, values * LoadOctet(gate.in, row, gate.width + col));
  }

  DenseGate gate;
  Matrix out;
};

struct GateGradientOctet {
  __device__ void operator()(int row, int col) const {
    const Octet gates = LoadOctet(gate.in, row, col);
    const Octet ups = LoadOctet(gate.in, row, gate.width + col);
    const Octet incoming = LoadOctet(gradient, row, col);
    Octet activated;
    Octet slopes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Both activations are x * sigmoid(x * (a + b x^2)); see Activate.
      const float x = gates[i];
      const float a = gate.activation == Activation::kSilu ? 1 : 1.59576912F;
      const float b = gate.activation == Activation::kSilu ? 0 : 0.07135482F;
      const float sigmoid = __fdividef(1, 1 + __expf(-x * (a + b * x * x)));
      activated[i] = x * sigmoid;
      slopes[i] = sigmoid + activated[i] * (1 - sigmoid) * (a + 3 * b * x * x);
    }
    StoreOctet(result, row, col, incoming * ups * slopes);
    StoreOctet(result, row, gate.width + col, incoming * activated);
  }

  DenseGate gate;
  Matrix gradient;
  Matrix result;
};

struct BiasOctet {
  __device__ void operator()(int row, int col) const {
    StoreOctet(rows, row, col, LoadOctet(rows, row, col) + Octet::Load(bias + col));
  }

  const float* bias;
  Matrix rows;
};

struct CopyOctet {
  __device__ void operator()(int row, int col) const {
    const int from = copy.from_rows == nullptr ? row : copy.from_rows[row];
    const int to = copy.to_rows == nullptr ? row : copy.to_rows[row];
    StoreOctet(copy.to, to, col, LoadOctet(copy.from, from, col));
  }

  RowCopy copy;
};

Grid NormGrid(const DenseNorm& norm) {
  const int warps = (norm.width / 8 - 1) / kWarpSize + 1;
  return {dim3(norm.num_rows, norm.num_runs), std::min(warps * kWarpSize, kMaxThreads)};
}

}  // namespace

void NormForward(const Queue& queue, const DenseNorm& norm, const Matrix& out, float* sum) {
  Launch(queue, NormForwardKernel, NormGrid(norm), norm, out, sum);
}

void NormBackward(const Queue& queue, const DenseNorm& norm, const Matrix& gradient,
                  const Matrix& result, float* total) {
  Launch(queue, NormBackwardKernel, NormGrid(norm), norm, gradient, result, total);
}

void Rotate(const Queue& queue, const DenseRotation& rotation) {
  const int count = rotation.num_pairs % 4 == 0 ? 4 : 1;
  const int threads = rotation.num_heads * rotation.num_pairs / count;
  Launch(queue, count == 4 ? RotateKernel<4> : RotateKernel<1>,
         {dim3(rotation.num_rows, (threads - 1) / kMaxThreads + 1), kMaxThreads}, rotation);
}

void GateForward(const Queue& queue, const DenseGate& gate, const Matrix& out) {
  ForEachOctet(queue, gate.num_rows, gate.width, GateOctet{gate, out});
}

void GateBackward(const Queue& queue, const DenseGate& gate, const Matrix& gradient,
                  const Matrix& result) {
  ForEachOctet(queue, gate.num_rows, gate.width, GateGradientOctet{gate, gradient, result});
}

void AddBias(const Queue& queue, int num_rows, int width, const float* bias, const Matrix& rows) {
  ForEachOctet(queue, num_rows, width, BiasOctet{bias, rows});
}

void CopyRows(const Queue& queue, const RowCopy& copy) {
  ForEachOctet(queue, copy.num_rows, copy.width, CopyOctet{copy});
}

}  // namespace nibble::cuda
