// Shuffles row-major weights into blocks.
#include "kernels/cuda/linear/packed_matrix.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {
namespace {

constexpr int kPackThreads = 256;

struct PackParams {
  WeightFormat format;
  WeightRows rows;
  int num_rows;
  int first_tile;
  PackedMatrix matrix;
};

// The bits of one weight as the block stores them.
template <typename T>
__device__ uint32_t ReadValue(const PackParams& p, size_t index) {
  const uint8_t* values = p.rows.values;
  if (p.format.bits == 4) return values[index / 2] >> (index % 2 * 4) & 15;
  if (p.format.bits != 0) return values[index];
  float value;
  if (p.format.type == DType::kF32) value = reinterpret_cast<const float*>(values)[index];
  if (p.format.type == DType::kF16) value = reinterpret_cast<const half*>(values)[index];
  if (p.format.type == DType::kBF16) value = reinterpret_cast<const nv_bfloat16*>(values)[index];
  return PackPair<T>(value, 0);
}

template <typename T>
__device__ void PackGroup(const PackParams& p, int from, unsigned to, uint8_t* block) {
  const BlockLayout layout = p.matrix.layout;
  T* factors = reinterpret_cast<T*>(block + layout.FactorsOffset());
  const float scale = p.rows.scales[from];
  const int zero = p.rows.zeros[from];
  factors[to] = T(scale);
  if (layout.HasZeros()) block[layout.ZerosOffset() + to] = zero;
  // Counted from the middle level, an offset is small, and so is what rounding it loses.
  if (layout.scaling == Scaling::kOffsets) {
    factors[to + 2] = T(scale * (layout.MiddleLevel() - zero) +
                        (p.format.has_offsets ? p.rows.offsets[from] : 0));
  }
}

// One block of threads assembles one block of weights in shared memory.
template <typename T>
__global__ void __launch_bounds__(kPackThreads) PackKernel(const PackParams p) {
  __shared__ uint32_t block[BlockLayout{}.Bytes() / 4];
  const BlockLayout layout = p.matrix.layout;
  const int cols = p.matrix.cols;
  const int first_row = blockIdx.y * kTileRows;
  const int first_col = blockIdx.x * kBlockCols;
  const auto inside = [&](int row, int col) {
    return first_row + row < p.num_rows && first_col + col < cols;
  };

  for (int i = threadIdx.x; i < layout.Bytes() / 4; i += kPackThreads) block[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < kTileRows * kBlockCols; i += kPackThreads) {
    const int row = i / kBlockCols;
    const int col = i % kBlockCols;
    if (!inside(row, col)) continue;
    const size_t index = static_cast<size_t>(first_row + row) * cols + first_col + col;
    const uint32_t value = ReadValue<T>(p, index);
    const auto put = [&](unsigned bit, uint32_t bits) {
      atomicOr(&block[bit / 32], bits << bit % 32);
    };
    put(layout.BitOffset(row, col), value & ((1 << layout.LowBits()) - 1));
    if (layout.bits > layout.LowBits()) put(layout.HighBitOffset(row, col), value >> 4);
  }
  for (int i = threadIdx.x; i < kTileRows * layout.NumGroups(); i += kPackThreads) {
    const int row = i / layout.NumGroups();
    const int group = i % layout.NumGroups();
    const int col = group * kBlockCols / layout.NumGroups();
    if (!inside(row, col)) continue;
    const int group_size = p.format.group_size;
    const int from = (first_row + row) * (cols / group_size) + (first_col + col) / group_size;
    PackGroup<T>(p, from, layout.GroupIndex(row, group), reinterpret_cast<uint8_t*>(block));
  }
  __syncthreads();
  auto* out = reinterpret_cast<uint32_t*>(
      p.matrix.data + p.matrix.BlockOffset(p.first_tile + blockIdx.y, blockIdx.x));
  for (int i = threadIdx.x; i < layout.Bytes() / 4; i += kPackThreads) out[i] = block[i];
}

}  // namespace

void PackRows(cudaStream_t stream, const WeightFormat& format, const WeightRows& rows, int begin,
              int end, const PackedMatrix& matrix) {
  const PackParams params = {format, rows, end - begin, begin / kTileRows, matrix};
  const dim3 blocks(matrix.BlocksPerTile(), (end - begin + kTileRows - 1) / kTileRows);
  WithType(matrix.type,
           [&]<typename T>(T) { PackKernel<T><<<blocks, kPackThreads, 0, stream>>>(params); });
  Check(cudaGetLastError(), "packing weights");
}

}  // namespace nibble::cuda
