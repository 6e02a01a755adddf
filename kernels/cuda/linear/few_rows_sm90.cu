// The Hopper linear kernel for up to 32 rows, where a layer is a stream of weights and what counts
// is the delay from the last weight to the next kernel's first product. So each warp multiplies one
// strip, and finishes its sums in the lanes that hold them. A lane has two tokens of every eight,
// which the blocks of a cluster share out, so that most lanes finish only one and can prepare for
// it beforehand.
#include "kernels/cuda/linear/expand.cuh"
#include "kernels/cuda/linear/finish.cuh"
#include "kernels/cuda/linear/pipeline_sm90.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace nibble::cuda {
namespace {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// A lane's sums for one strip and 8 tokens: two outputs of each of two tokens.
struct Quad {
  float4 sums = {};  // As mma.sync leaves them: x and y are the first output's.

  __device__ float2 OfToken(int i) const {
    return i == 0 ? float2{sums.x, sums.z} : float2{sums.y, sums.w};
  }

  __device__ void Scale(float factor) {
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }

  __device__ void Add(const float* part, float2 scales) {
    sums = {sums.x + part[0] * scales.x, sums.y + part[1] * scales.x, sums.z + part[2] * scales.y,
            sums.w + part[3] * scales.y};
  }
};

// The row of a lane's i-th token.
__device__ inline int RowOf(int lane, int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

// With one scale for the whole block, it is cheaper to apply it to the sums than to the weights.
template <typename WarpStrip>
constexpr bool kScalesSums = WarpStrip::kScaling == Scaling::kWide;

template <typename WarpStrip>
__device__ void ExpandQuarter(const WarpStrip& strip, int quarter, QuarterWeights& out) {
  if constexpr (kScalesSums<WarpStrip>) {
    strip.ExpandUnscaled(quarter, out);
  } else {
    strip.Expand(quarter, out);
  }
}

// Up to 8 tokens: mma.sync, in two chains of dependent products, and no warp waits for another.
// `line` is where the lane points ldmatrix within a panel.
template <typename T, typename L>
__device__ void MultiplyAlone(const Strip<T, L>& strip, uint32_t tokens, int panel_bytes,
                              uint32_t line, float (&sums)[8]) {
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    QuarterWeights weights;
    ExpandQuarter(strip, quarter, weights);
    uint32_t b[4];
    LoadMatrices(b, tokens + quarter / 2 * panel_bytes + (line ^ (quarter % 2 * 64)));
    Mma<T>(sums, weights[0], b[0], b[1]);
    Mma<T>(sums + 4, weights[1], b[2], b[3]);
  }
  __syncwarp();
}

// More tokens: wgmma, since it reads them from shared memory once for four strips.
template <typename T, typename L, int kSums>
__device__ void MultiplyTogether(const Strip<T, L>& strip, uint32_t tokens, float (&sums)[kSums]) {
  const uint64_t operand = SwizzledOperand(tokens);
  QuarterWeights weights[kQuarters];
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    ExpandQuarter(strip, quarter, weights[quarter]);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int offset_bytes = quarter / 2 * kSums * 256 + (quarter % 2 * 2 + step) * 32;
      Wgmma<T>(sums, weights[quarter][step], operand + offset_bytes / 16, quarter + step > 0);
    }
    WgmmaCommit();
  }
  WgmmaWait<0>();
  PinRegisters(sums);
}

template <typename T, typename L, int kOctets>
__device__ void Consume(const BlockWork& work, int tiles, int warp, int lane, const uint8_t* shared,
                        Ring ring, Quad (&quads)[kOctets]) {
  using WarpStrip = Strip<T, L>;
  constexpr int kChains = std::max(kOctets, 2);
  // A stage of up to 8 tokens holds only those that exist.
  const int token = min(lane % 8, work.num_tokens - 1);
  const uint32_t line = token * 128 + (lane / 8 ^ token) * 16;
  const uint8_t* weights = shared + work.weights_offset + warp / 4 * WarpStrip::kBlockBytes;
#pragma unroll 1
  for (int block = 0; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Filled(ring.stage), ring.lap);
    const WarpStrip strip(weights + ring.stage * tiles * WarpStrip::kBlockBytes, warp % 4, lane);
    const uint32_t tokens = SharedAddress(shared) + ring.stage * work.token_bytes;
    float sums[4 * kChains];
    if constexpr (kOctets == 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = 0;
      MultiplyAlone(strip, tokens, work.token_bytes / 2, line, sums);
    } else {
      MultiplyTogether(strip, tokens, sums);
    }
    if (lane == 0) Arrive(ring.Drained(ring.stage));
    const float2 scales = kScalesSums<WarpStrip> ? strip.SumScales() : float2{1, 1};
#pragma unroll
    for (int i = 0; i < kChains; ++i) quads[i % kOctets].Add(sums + 4 * i, scales);
  }
  if constexpr (kScalesSums<WarpStrip>) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) quads[i].Scale(WarpStrip::kUnscaledGain);
  }
}

// Where the sums of a block's tokens arrive: [turn][block of the cluster][consumer thread].
struct Mailbox {
  float2* slots;  // Already at this thread's.
  int threads;
  uint32_t barrier;

  // Token i goes to block i % splits, as its turn i / splits.
  template <int kOctets>
  __device__ void Send(const Quad (&quads)[kOctets]) const {
    int owner = 0;
    float2* slot = slots + blockIdx.x * threads;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const float2 sums = quads[i / 2].OfToken(i % 2);
      if (owner == blockIdx.x) {
        *slot = sums;
      } else {
        SendToPeer(PeerAddress(SharedAddress(slot), owner), sums, PeerAddress(barrier, owner));
      }
      if (++owner < gridDim.x) continue;
      owner = 0;
      slot += gridDim.x * threads;
    }
  }

  __device__ Run<2> Total(int turn) const {
    const float2* first = slots + turn * gridDim.x * threads;
    Run<2> total = {};
#pragma unroll
    for (int block = 0; block < kMaxHopperSplits; ++block) {
      const float2 part = block < gridDim.x ? first[block * threads] : float2{};
      total = total + Run<2>{part.x, part.y};
    }
    return total;
  }
};

// A lane's two outputs. The whole warp makes each call.
template <typename T, int kOctets>
class LaneOutputs {
 public:
  static constexpr int kTokens = 2 * kOctets;

  __device__ LaneOutputs(const LinearParams& params, int lane, int strip_col)
      : p_(params), lane_(lane), finisher_(params, strip_col + lane / 4 * 2) {}

  // The lane's first token is the block's number. Without a cluster, a gated output needs only the
  // rows' factors, and lane r fetches row r's.
  __device__ void Aim() { Aim(IsUnsplitGate() ? lane_ : RowOf(lane_, blockIdx.x)); }

  __device__ void Load() {
    if (p_.square_sums != nullptr) square_sum_ = p_.square_sums[row_];
    if (finisher_.exists()) run_ = finisher_.LoadRun(row_);
  }

  __device__ void Finish(const Quad (&quads)[kOctets], const Mailbox& mailbox) {
    if (IsUnsplitGate()) return FinishGate(quads);
    mailbox.Send(quads);
    if (blockIdx.x >= kTokens) return;
    float factor = finisher_.Factor(square_sum_);
    if (gridDim.x > 1) AwaitPhase(mailbox.barrier, 0);
#pragma unroll 1
    for (int turn = 0, token = blockIdx.x;; ++turn) {
      float squares = finisher_.Finish(row_, mailbox.Total(turn), {run_, factor, destination_});
      if (p_.out.kind == LinearOutput::Kind::kResidual) {
        squares = SumOverLanes(squares, kWarpSize, 4);
        if (lane_ < 4 && destination_ != nullptr) AddSquares(p_.out.residual.norm, row_, squares);
      }
      token += gridDim.x;
      if (token >= kTokens) return;
      Aim(RowOf(lane_, token));
      Load();
      factor = finisher_.Factor(square_sum_);
    }
  }

 private:
  __device__ bool IsUnsplitGate() const {
    return gridDim.x == 1 && p_.out.kind == LinearOutput::Kind::kGated;
  }

  __device__ void Aim(int row) {
    row_ = min(row, p_.num_rows - 1);
    const bool exists = row == row_ && finisher_.exists();
    destination_ = exists ? finisher_.Destination(row, finisher_.LoadSlot(row)) : nullptr;
  }

  __device__ void FinishGate(const Quad (&quads)[kOctets]) const {
    const float own_factor = finisher_.Factor(square_sum_);
    const Run<2> bias = finisher_.exists() ? finisher_.Bias() : Run<2>{};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int row = RowOf(lane_, i);
      const float factor = __shfl_sync(kAllLanes, own_factor, row);
      const float2 sums = quads[i / 2].OfToken(i % 2);
      if (finisher_.exists() && row < p_.num_rows)
        finisher_.StoreGated(Run<2>{sums.x, sums.y} * factor + bias, finisher_.GatedAddress(row));
    }
  }

  const LinearParams& p_;
  int lane_;
  Finisher<T, 2> finisher_;
  int row_ = 0;
  void* destination_ = nullptr;
  SquareSum square_sum_ = 0;
  Run<2> run_ = {};
};

#endif

// Few registers let many blocks share an SM, of this kernel and of the next.
template <typename T, typename L, int kOctets>
__global__ void __maxnreg__(kOctets == 1 ? 64 : (kOctets == 2 ? 80 : 96))
    FewRowsKernel(const __grid_constant__ LinearParams p, const LinearTiling tiling) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  constexpr BlockLayout kLayout = L::kValue;
  extern __shared__ __align__(1024) uint8_t shared[];
  const BlockWork work(p, tiling, tiling.tokens);
  uint8_t* after_stages = shared + tiling.stages * StageBytes(kLayout, tiling.tokens, tiling.tiles);
  const Ring ring = {SharedAddress(after_stages + MailboxBytes(tiling)), tiling.stages};
  const uint32_t mail_barrier = ring.Filled(ring.stages);
  const int consumers = FewRowsConsumers(tiling);
  const bool clustered = gridDim.x > 1;
  const bool finishes = blockIdx.x < 2 * kOctets;

  ring.Initialize(consumers / kWarpSize);
  if (clustered && finishes && threadIdx.x == 0) {
    const int turns = (2 * kOctets - 1 - blockIdx.x) / gridDim.x + 1;
    InitBarrier(mail_barrier, 1);
    ArriveExpecting(mail_barrier, turns * (gridDim.x - 1) * consumers * sizeof(float2));
    PublishBarriers();
  }
  __syncthreads();
  if (clustered) ClusterArriveRelaxed();
  if (threadIdx.x >= consumers) {
    if (threadIdx.x == consumers)
      Produce<kLayout.Bytes()>(p, tiling, work, SharedAddress(shared), ring);
    return;
  }

  // The shuffle hides where the number came from. Otherwise ptxas saves registers by reading it
  // again in every turn of the loop, which is slow.
  const unsigned thread = __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x);
  const int warp = thread / kWarpSize;
  const int lane = thread % kWarpSize;
  LaneOutputs<T, kOctets> outputs(p, lane, work.first_tile * kTileRows + warp * kStripRows);
  if (finishes) outputs.Aim();
  if (clustered) ClusterWait();
  // Also in the blocks that read nothing: this wait sleeps, while one on a stage would take the
  // running kernel's issue slots.
  AwaitPredecessor();
  if (finishes) outputs.Load();
  __syncwarp();

  Quad quads[kOctets];
  Consume<T, L>(work, tiling.tiles, warp, lane, shared, ring, quads);
  outputs.Finish(quads,
                 {reinterpret_cast<float2*>(after_stages) + thread, consumers, mail_barrier});
#endif
}

}  // namespace

void FewRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const Grid grid = {.blocks = HopperBlocks(params, tiling),
                     .threads = FewRowsConsumers(tiling) + kWarpSize,
                     .shared_bytes = HopperSharedBytes(params.weights.layout, tiling),
                     .cluster_size = tiling.splits};
  WithType(params.weights.type, [&]<typename T>(T) {
    WithLayout(params.weights.layout, [&]<typename L>(L) {
      auto* kernel = tiling.tokens <= 8 ? FewRowsKernel<T, L, 1> : FewRowsKernel<T, L, 2>;
      if constexpr (MaxFewRows(L::kValue) > 16) {
        if (tiling.tokens > 16) kernel = FewRowsKernel<T, L, 4>;
      }
      Launch(queue, kernel, grid, params, tiling);
    });
  });
}

}  // namespace nibble::cuda
