// Attention's backward pass. With P the softmax, recomputed from the log-sums:
//
//   dS = P * (dO V^T - mean),  where a query's mean is dot(dO, O)
//   dQ = scale * dS K          dK = scale * dS^T Q          dV = P^T dO
//
// Some blocks own keys, and step through the queries of every head that shares them. The others
// own queries and step through keys. Both kinds compute dS, which makes seven products where five
// would do; in return no sum leaves its registers, and the results are the same in every run.
#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "kernels/cuda/training/attention_tiles.cuh"

namespace nibble::cuda {
namespace {

struct BackwardProblem : DenseAttention {
  AttentionGradients gradients;
  float* means;  // Laid out as the log-sums.
  float log2_scale;
  // How far behind and ahead of itself a query sees.
  int reach_back;
  int reach_ahead;
};

// Eight lanes take one head of one row.
constexpr int kMeanLanes = 8;
constexpr int kMeanThreads = 256;

__global__ void __launch_bounds__(kMeanThreads)
    MeansKernel(const __grid_constant__ BackwardProblem problem) {
  AwaitPredecessor();
  AdmitSuccessor();
  const int head = blockIdx.y;
  const int row = (blockIdx.x * kMeanThreads + threadIdx.x) / kMeanLanes;
  const int dim = row < problem.num_rows ? problem.shape.head_dim : 0;
  float sum = 0;
  for (int i = threadIdx.x % kMeanLanes * 8; i < dim; i += kMeanLanes * 8) {
    const auto load = [&](const Matrix& matrix) {
      return *reinterpret_cast<const uint4*>(matrix.Row(row) + head * dim + i);
    };
    const auto dot = [](uint32_t a, uint32_t b) {
      const float2 x = UnpackPair<nv_bfloat16>(a);
      const float2 y = UnpackPair<nv_bfloat16>(b);
      return x.x * y.x + x.y * y.y;
    };
    const uint4 a = load(problem.out);
    const uint4 b = load(problem.gradients.out);
    sum += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
  }
  for (int width = 1; width < kMeanLanes; width *= 2) sum += __shfl_xor_sync(kAllLanes, sum, width);
  if (dim > 0 && threadIdx.x % kMeanLanes == 0) problem.means[QueryIndex(problem, head, row)] = sum;
}

// The gradients that a block makes. Those of the widest keys and values do not fit in registers
// together.
enum class Makes { kQueries, kKeysAndValues, kKeys, kValues };

// Each side has two tiles: queries and the gradients of their results, or keys and values.
template <typename Tiles>
struct BackwardShared {
  uint8_t own[2][Tiles::kOwnBytes];
  uint8_t steps[2][2][Tiles::kStepBytes];            // By stage.
  float log_sums_and_means[2][2][Tiles::kStepRows];  // By stage, where steps are queries.
};

template <typename Tiles, Makes kMakes>
class BackwardBlock {
 public:
  // Within a sequence, the tiles that a causal mask leaves the most work come first.
  __device__ BackwardBlock(const BackwardProblem& problem, BackwardShared<Tiles>& shared, int job)
      : problem_(problem),
        shared_(shared),
        sequence_(problem, job / NumHeads() / NumOwnTiles(problem.max_length)),
        head_(job % NumHeads()) {
    const int num_tiles = NumOwnTiles(problem.max_length);
    const int tile = job / NumHeads() % num_tiles;
    first_ = (kOwnsKeys ? tile : num_tiles - 1 - tile) * kOwnRows;
  }

  __device__ void Run() {
    if (first_ >= sequence_.length) return;
    const int group = problem_.shape.num_heads / problem_.shape.num_kv_heads;
    const int begin = Met(first_).begin;
    const int end = Met(first_ + kOwnRows - 1).end;
    int head = kOwnsKeys ? head_ * group : head_ / group;
    const int end_head = head + (kOwnsKeys ? group : 1);
    FetchSide<kOwnRows>(kOwnsKeys, head_, first_, SharedAddress(shared_.own));
    FetchStep(head, begin, 0);
    if (!kOwnsKeys) LoadOwnLogSumsAndMeans();
    for (int row = begin, stage = 0; head < end_head; stage ^= 1) {
      const int step_row = row;
      row += kStepRows;
      if (row >= end) {
        row = begin;
        ++head;
      }
      Step(step_row, stage, [&] {
        if (head < end_head) FetchStep(head, row, stage ^ 1);
      });
    }
    Store();
  }

 private:
  static constexpr bool kOwnsKeys = kMakes != Makes::kQueries;
  static constexpr bool kNeedsSlopes = kMakes != Makes::kValues;  // That is, dS.
  static constexpr bool kMakesValues = kOwnsKeys && kMakes != Makes::kKeys;
  static constexpr int kStepRows = Tiles::kStepRows;
  using Dots = typename Tiles::Dots;

  __device__ int NumHeads() const {
    return kOwnsKeys ? problem_.shape.num_kv_heads : problem_.shape.num_heads;
  }

  // The rows of the other side that an own row meets.
  __device__ KeyRange Met(int row) const {
    const int before = kOwnsKeys ? problem_.reach_ahead : problem_.reach_back;
    const int after = kOwnsKeys ? problem_.reach_back : problem_.reach_ahead;
    return {max(row - before, 0), min(row + after + 1, sequence_.length)};
  }

  template <int kRows>
  __device__ void FetchSide(bool of_keys, int head, int row, uint32_t tiles) const {
    const Matrix& first = of_keys ? problem_.keys : problem_.queries;
    const Matrix& second = of_keys ? problem_.values : problem_.gradients.out;
    Tiles::template Fetch<kRows>(tiles, sequence_.Rows(first, head, row));
    Tiles::template Fetch<kRows>(tiles + kRows * Tiles::kDim * 2,
                                 sequence_.Rows(second, head, row));
  }

  __device__ void LoadOwnLogSumsAndMeans() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_ + OwnRow(half), sequence_.length - 1);
      const size_t index = QueryIndex(problem_, head_, sequence_.start + row);
      own_log_sums_and_means_[0][half] = problem_.log_sums[index];
      own_log_sums_and_means_[1][half] = problem_.means[index];
    }
  }

  __device__ void FetchStep(int head, int row, int stage) const {
    FetchSide<kStepRows>(!kOwnsKeys, head, row, SharedAddress(shared_.steps[stage]));
    if (!kOwnsKeys || threadIdx.x >= 2 * kStepRows) return;
    const int query = min(row + static_cast<int>(threadIdx.x % kStepRows), sequence_.length - 1);
    const float* array = threadIdx.x < kStepRows ? problem_.log_sums : problem_.means;
    __pipeline_memcpy_async(&shared_.log_sums_and_means[stage][0][0] + threadIdx.x,
                            array + QueryIndex(problem_, head, sequence_.start + query),
                            sizeof(float));
  }

  // The log-sums (`which` is 0) or the means (1) of the queries of elements i and i + 1.
  __device__ float2 OfQueries(int which, int stage, int i) const {
    if constexpr (kOwnsKeys) {
      const float* values = shared_.log_sums_and_means[stage][which];
      return *reinterpret_cast<const float2*>(values + i / 4 * 8 + Lane() % 4 * 2);
    } else {
      const float value = own_log_sums_and_means_[which][i / 2 % 2];
      return {value, value};
    }
  }

  // Turns dots into P.
  __device__ void Weigh(Dots& dots, int row, int stage) const {
#pragma unroll
    for (int i = 0; i < kStepRows / 2; i += 2) {
      const float2 log_sums = OfQueries(0, stage, i);
      dots[i] = Exp2(fmaf(dots[i], problem_.log2_scale, -log_sums.x));
      dots[i + 1] = Exp2(fmaf(dots[i + 1], problem_.log2_scale, -log_sums.y));
    }
    if (row >= Met(first_ + kOwnRows - 1).begin && row + kStepRows <= Met(first_).end) return;
#pragma unroll
    for (int i = 0; i < kStepRows / 2; ++i) {
      const KeyRange met = Met(first_ + OwnRow(i / 2 % 2));
      const unsigned place = row + Lane() % 4 * 2 - met.begin + (i / 4 * 8 + i % 2);
      if (place >= static_cast<unsigned>(met.end - met.begin)) dots[i] = 0;
    }
  }

  // `fetch_next` runs while the tensor cores are busy.
  template <typename FetchNext>
  __device__ void Step(int row, int stage, FetchNext fetch_next) {
    const uint32_t own = SharedAddress(shared_.own);
    const uint32_t step = SharedAddress(shared_.steps[stage]);
    Dots weights = {};
    Dots slopes = {};
    Tiles::AwaitFetches();
    Tiles::StartDots(weights, own, step);
    if (kNeedsSlopes) Tiles::StartDots(slopes, own + Tiles::kOwnBytes, step + Tiles::kStepBytes);
    fetch_next();
    Tiles::template Finish<kNeedsSlopes ? 1 : 0>(weights);
    Weigh(weights, row, stage);
    typename Tiles::Weights packed_weights;
    typename Tiles::Weights packed_slopes;
    if (kNeedsSlopes) {
      Tiles::Finish(slopes);
#pragma unroll
      for (int i = 0; i < kStepRows / 2; i += 2) {
        const float2 means = OfQueries(1, stage, i);
        slopes[i] = weights[i] * (slopes[i] - means.x);
        slopes[i + 1] = weights[i + 1] * (slopes[i + 1] - means.y);
      }
      PackWeights<nv_bfloat16>(slopes, packed_slopes);
    }
    if (kMakesValues) PackWeights<nv_bfloat16>(weights, packed_weights);
    if (kNeedsSlopes) Tiles::StartSums(of_own_, packed_slopes, step);
    if (kMakesValues) Tiles::StartSums(of_values_, packed_weights, step + Tiles::kStepBytes);
    if (kNeedsSlopes) Tiles::Finish(of_own_);
    if (kMakesValues) Tiles::Finish(of_values_);
  }

  __device__ void Store() const {
    const AttentionGradients& gradients = problem_.gradients;
    const float scale = problem_.shape.scale;
    if (kNeedsSlopes) {
      Tiles::Store(of_own_, {scale, scale}, shared_.own[0],
                   sequence_.Rows(kOwnsKeys ? gradients.keys : gradients.queries, head_, first_));
    }
    if (kMakesValues) {
      Tiles::Store(of_values_, {1, 1}, shared_.own[1],
                   sequence_.Rows(gradients.values, head_, first_));
    }
  }

  const BackwardProblem& problem_;
  BackwardShared<Tiles>& shared_;
  const DenseSequence sequence_;
  const int head_;
  int first_;
  float own_log_sums_and_means_[2][2];  // By half, where the block owns queries.
  typename Tiles::Sums of_own_ = {};    // dQ or dK.
  typename Tiles::Sums of_values_ = {};
};

template <typename Tiles>
constexpr int kBlocksPerKeyTile = Tiles::kDim > 128 ? 2 : 1;

// The blocks that own keys run longest and so start first; the others fill the gaps.
template <typename Tiles>
__global__ void __launch_bounds__(kTileThreads)
    AttendBackwardKernel(const __grid_constant__ BackwardProblem problem, int num_key_blocks) {
  extern __shared__ __align__(1024) uint8_t backward_tiles[];
  auto& shared = *reinterpret_cast<BackwardShared<Tiles>*>(backward_tiles);
  AwaitPredecessor();
  AdmitSuccessor();
  if constexpr (Tiles::kFitsTarget) {
    const int block = blockIdx.x;
    if (block >= num_key_blocks) {
      BackwardBlock<Tiles, Makes::kQueries>(problem, shared, block - num_key_blocks).Run();
    } else if constexpr (kBlocksPerKeyTile<Tiles> == 1) {
      BackwardBlock<Tiles, Makes::kKeysAndValues>(problem, shared, block).Run();
    } else if (block % 2 == 0) {
      BackwardBlock<Tiles, Makes::kKeys>(problem, shared, block / 2).Run();
    } else {
      BackwardBlock<Tiles, Makes::kValues>(problem, shared, block / 2).Run();
    }
  }
}

}  // namespace

size_t AttentionWorkspaceBytes(const AttentionShape& shape, int num_rows) {
  return sizeof(float) * shape.num_heads * num_rows;
}

void AttendBackward(const Queue& queue, const DenseAttention& attention,
                    const AttentionGradients& gradients) {
  if (attention.num_rows == 0) return;
  const AttentionShape& shape = attention.shape;
  // Past every sequence's end, also from the rows that pad its last tile.
  const int far = attention.max_length + kOwnRows;
  const BackwardProblem problem = {attention,
                                   gradients,
                                   static_cast<float*>(gradients.workspace),
                                   shape.scale * static_cast<float>(M_LOG2E),
                                   shape.window > 0 ? std::min(shape.window - 1, far) : far,
                                   shape.causal ? 0 : far};
  const int num_tiles = attention.num_sequences * NumOwnTiles(attention.max_length);
  WithAttentionTiles(queue, shape, [&](auto tiles) {
    using Tiles = decltype(tiles);
    const dim3 mean_blocks((attention.num_rows - 1) / (kMeanThreads / kMeanLanes) + 1,
                           shape.num_heads);
    Launch(queue, MeansKernel, {mean_blocks, kMeanThreads}, problem);
    const int num_key_blocks = num_tiles * shape.num_kv_heads * kBlocksPerKeyTile<Tiles>;
    const Grid grid = {dim3(num_key_blocks + num_tiles * shape.num_heads), kTileThreads,
                       sizeof(BackwardShared<Tiles>)};
    Launch(queue, AttendBackwardKernel<Tiles>, grid, problem, num_key_blocks);
  });
}

}  // namespace nibble::cuda
