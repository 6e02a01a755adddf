// Attention's forward pass for training. A block owns 64 queries of one head, and copies the next
// keys and values while it works on the present ones.
#include "kernels/cuda/training/attention_tiles.cuh"

namespace nibble::cuda {
namespace {

template <typename Tiles>
class ForwardBlock {
 public:
  static constexpr int kStageBytes = 2 * Tiles::kStepBytes;
  static constexpr int kSharedBytes = Tiles::kOwnBytes + 2 * kStageBytes;

  // Within a sequence the last queries, which see the most keys, come first.
  __device__ ForwardBlock(const DenseAttention& attention, uint8_t* shared)
      : attention_(attention),
        shared_(shared),
        sequence_(attention, blockIdx.z),
        first_((gridDim.y - 1 - blockIdx.y) * kOwnRows) {}

  __device__ void Run(const AttentionProblem& one_head) {
    if (first_ >= sequence_.length) return;
    Queries queries = {{0, sequence_.length, sequence_.length}, 0, first_};
    const KeyRange keys = queries.KeysSeenByAny(one_head, kOwnRows);
    queries.first += Warp() * kQueriesPerWarp;
    const KeyRange unmasked = queries.KeysSeenByAll(one_head, kQueriesPerWarp);
    softmax_.Start(one_head, queries);

    const uint32_t own = SharedAddress(shared_);
    uint32_t stage = own + Tiles::kOwnBytes;
    uint32_t next_stage = stage + kStageBytes;
    Tiles::template Fetch<kOwnRows>(own, sequence_.Rows(attention_.queries, blockIdx.x, first_));
    FetchStep(keys.begin, stage);
    for (int key = keys.begin; key < keys.end; key += Tiles::kStepRows) {
      const int next_key = key + Tiles::kStepRows;
      typename Tiles::Dots scores = {};
      Tiles::AwaitFetches();
      Tiles::StartDots(scores, own, stage);
      if (next_key < keys.end) FetchStep(next_key, next_stage);
      Tiles::Finish(scores);
      if (key < unmasked.begin || next_key > unmasked.end) softmax_.HideUnseen(scores, key);
      softmax_.Weigh(scores, one_head.log2_scale);
      softmax_.Rescale(sums_);
      typename Tiles::Weights weights;
      PackWeights<nv_bfloat16>(scores, weights);
      Tiles::StartSums(sums_, weights, stage + Tiles::kStepBytes);
      Tiles::Finish(sums_);
      std::swap(stage, next_stage);
    }
    Store(one_head.log2_scale);
  }

 private:
  __device__ void FetchStep(int key, uint32_t stage) const {
    const AttentionShape& shape = attention_.shape;
    const int kv_head = blockIdx.x / (shape.num_heads / shape.num_kv_heads);
    Tiles::template Fetch<Tiles::kStepRows>(stage, sequence_.Rows(attention_.keys, kv_head, key));
    Tiles::template Fetch<Tiles::kStepRows>(stage + Tiles::kStepBytes,
                                            sequence_.Rows(attention_.values, kv_head, key));
  }

  __device__ void Store(float log2_scale) const {
    const float totals[2] = {softmax_.Total(0), softmax_.Total(1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_ + OwnRow(half);
      if (Lane() % 4 == 0 && row < sequence_.length) {
        attention_.log_sums[QueryIndex(attention_, blockIdx.x, sequence_.start + row)] =
            softmax_.Largest(half) * log2_scale + __log2f(totals[half]);
      }
    }
    Tiles::Store(sums_, {__fdividef(1, totals[0]), __fdividef(1, totals[1])}, shared_,
                 sequence_.Rows(attention_.out, blockIdx.x, first_));
  }

  const DenseAttention& attention_;
  uint8_t* const shared_;
  const DenseSequence sequence_;
  const int first_;
  OnlineSoftmax softmax_;
  typename Tiles::Sums sums_ = {};
};

template <typename Tiles>
__global__ void __launch_bounds__(kTileThreads)
    AttendForwardKernel(const __grid_constant__ DenseAttention attention,
                        const __grid_constant__ AttentionProblem one_head) {
  extern __shared__ __align__(1024) uint8_t forward_tiles[];
  AwaitPredecessor();
  AdmitSuccessor();
  if constexpr (Tiles::kFitsTarget) ForwardBlock<Tiles>(attention, forward_tiles).Run(one_head);
}

}  // namespace

void AttendForward(const Queue& queue, const DenseAttention& attention) {
  if (attention.num_rows == 0) return;
  // A block's masks and softmax are those of a model with a single head.
  AttentionParams one_head = {.shape = attention.shape};
  one_head.shape.num_heads = 1;
  one_head.shape.num_kv_heads = 1;
  const dim3 blocks(attention.shape.num_heads, NumOwnTiles(attention.max_length),
                    attention.num_sequences);
  WithAttentionTiles(queue, attention.shape, [&](auto tiles) {
    using Tiles = decltype(tiles);
    Launch(queue, AttendForwardKernel<Tiles>,
           {blocks, kTileThreads, ForwardBlock<Tiles>::kSharedBytes}, attention,
           AttentionProblem(one_head));
  });
}

}  // namespace nibble::cuda
