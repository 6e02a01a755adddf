// The Hopper linear kernel for up to 16 rows, where a layer is a stream of weights and what counts
// is the delay from the last weight to the next kernel's first product. So each warp runs on its
// own: it asks for what its outputs will need, multiplies one strip with mma.sync, and finishes its
// sums in the registers that hold them. In a cluster, the other blocks send their sums to the
// first.
#include "kernels/cuda/linear/expand.cuh"
#include "kernels/cuda/linear/finish.cuh"
#include "kernels/cuda/linear/pipeline_sm90.cuh"

namespace nibble::cuda {
namespace {

constexpr int kConsumers = kFewRowsTiles * 4 * kWarpSize;  // A warp for each strip.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// A lane's sums for one strip and 8 tokens: two outputs of each of two tokens.
struct Quad {
  float4 sums = {};  // As mma.sync leaves them: x and y are the first output's.

  __device__ Run<2> OfToken(int i) const {
    return i == 0 ? Run<2>{sums.x, sums.z} : Run<2>{sums.y, sums.w};
  }

  __device__ void Add(const float4& part, float2 scales = {1, 1}) {
    sums = {sums.x + part.x * scales.x, sums.y + part.y * scales.x, sums.z + part.z * scales.y,
            sums.w + part.w * scales.y};
  }
};

// The row of a lane's i-th token.
__device__ inline int RowOf(int lane, int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

// `lines` is where the lane points ldmatrix within a panel, for each 8 tokens.
template <typename T, int kBits, int kGroups, int kOctets>
__device__ void MultiplyBlock(const Strip<T, kBits, kGroups>& strip, uint32_t tokens,
                              int panel_bytes, const uint32_t (&lines)[kOctets],
                              Quad (&quads)[kOctets]) {
  // With one scale for the whole block, it is cheaper to apply it to the sums than to the weights.
  constexpr bool kScalesSums = kGroups == 1;
  // Two chains of dependent products: one for each octet, or else for each step.
  float4 chains[2] = {};
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    QuarterWeights weights;
    strip.template Expand<!kScalesSums>(quarter, weights);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      uint32_t b[4];
      LoadMatrices(b, tokens + quarter / 2 * panel_bytes + (lines[octet] ^ (quarter % 2 * 64)));
      Mma<T>(&chains[octet].x, weights[0], b[0], b[1]);
      Mma<T>(&chains[kOctets == 1 ? 1 : octet].x, weights[1], b[2], b[3]);
    }
  }
  const float2 scales = kScalesSums ? strip.Scales() : float2{1, 1};
  quads[0].Add(chains[0], scales);
  quads[kOctets - 1].Add(chains[1], scales);
}

template <typename T, int kBits, int kGroups, int kOctets>
__device__ void Consume(const BlockWork& work, int warp, int lane, const uint8_t* shared, Ring ring,
                        Quad (&quads)[kOctets]) {
  using WarpStrip = Strip<T, kBits, kGroups>;
  uint32_t lines[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    // A stage holds only the tokens that exist.
    const int token = min(octet * 8 + lane % 8, work.num_tokens - 1);
    lines[octet] = token * 128 + (lane / 8 ^ token % 8) * 16;
  }
  const uint8_t* weights = shared + work.weights_offset + warp / 4 * WarpStrip::kBlockBytes;
#pragma unroll 1
  for (int block = 0; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Filled(ring.stage), ring.lap);
    const WarpStrip strip(weights + ring.stage * kFewRowsTiles * WarpStrip::kBlockBytes, warp % 4,
                          lane);
    MultiplyBlock(strip, SharedAddress(shared) + ring.stage * work.token_bytes,
                  work.token_bytes / 2, lines, quads);
    __syncwarp();
    if (lane == 0) Arrive(ring.Drained(ring.stage));
  }
}

// Lies in a cluster's first block: [other block][quad][consumer thread].
struct Mailbox {
  float4* slots;
  uint32_t barrier;

  template <int kOctets>
  __device__ void Send(const Quad (&quads)[kOctets]) const {
    const uint32_t own = PeerAddress(
        SharedAddress(slots + (blockIdx.x - 1) * kOctets * kConsumers + threadIdx.x), 0);
#pragma unroll
    for (int i = 0; i < kOctets; ++i)
      SendToPeer(own + i * kConsumers * 16, quads[i].sums, PeerAddress(barrier, 0));
  }

  template <int kOctets>
  __device__ void AddReceived(Quad (&quads)[kOctets]) const {
    AwaitPhase(barrier, 0);
#pragma unroll 2
    for (int other = 0; other < gridDim.x - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        quads[i].Add(slots[(other * kOctets + i) * kConsumers + threadIdx.x]);
    }
  }
};

// A lane's two outputs for each of its tokens. The whole warp makes each call.
template <typename T, int kOctets>
class LaneOutputs {
 public:
  __device__ LaneOutputs(const LinearParams& params, int lane, int strip_col)
      : p_(params), lane_(lane), finisher_(params, strip_col + lane / 4 * 2) {}

  // Lane r loads what row r has in common for all outputs: that saves registers, and requests to
  // the one cache line that every warp of the grid wants.
  __device__ void Load() {
    common_ = finisher_.LoadCommon(min(lane_, p_.num_rows - 1));
    if (!finisher_.exists()) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      runs_[i] = finisher_.LoadRun(min(RowOf(lane_, i), p_.num_rows - 1));
  }

  __device__ void Prepare() {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int row = RowOf(lane_, i);
      const Operands operands = {runs_[i], __shfl_sync(kAllLanes, common_.square_sum, row),
                                 __shfl_sync(kAllLanes, common_.slot, row)};
      if (finisher_.exists() && row < p_.num_rows) pending_[i] = finisher_.Prepare(row, operands);
    }
  }

  __device__ void Finish(const Quad (&quads)[kOctets]) const {
    float squares[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      squares[i] = finisher_.Finish(RowOf(lane_, i), quads[i / 2].OfToken(i % 2), pending_[i]);
    if (p_.out.kind != LinearOutput::Kind::kResidual) return;
    // Lanes 4i to 4i + 3 take the i-th of their tokens, so that one atomic serves all rows.
    float own = 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float total = SumOverLanes(squares[i], kWarpSize, 4);
      if (lane_ / 4 == i) own = total;
    }
    const int row = RowOf(lane_, lane_ / 4);
    if (row < p_.num_rows) AddSquares(p_.out.residual.norm, row, own);
  }

 private:
  static constexpr int kTokens = 2 * kOctets;
  using Operands = typename Finisher<T, 2>::Operands;

  const LinearParams& p_;
  int lane_;
  Finisher<T, 2> finisher_;
  Operands common_ = {};
  Run<2> runs_[kTokens] = {};
  typename Finisher<T, 2>::Pending pending_[kTokens] = {};
};

#endif

// 72 registers let three blocks share an SM, of this kernel and of the next.
template <typename T, int kBits, int kGroups, int kOctets>
__global__ void __maxnreg__(72)
    FewRowsKernel(const __grid_constant__ LinearParams p, const LinearTiling tiling) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  constexpr BlockLayout kLayout = {kBits, kGroups};
  extern __shared__ __align__(128) uint8_t shared[];
  const BlockWork work(p, tiling, tiling.tokens);
  uint8_t* after_stages =
      shared + tiling.stages * StageBytes(kLayout, tiling.tokens, kFewRowsTiles);
  const Ring ring = {SharedAddress(after_stages + MailboxBytes(tiling)), tiling.stages};
  const Mailbox mailbox = {reinterpret_cast<float4*>(after_stages), ring.Filled(ring.stages)};
  const bool finishes = blockIdx.x == 0;
  const bool clustered = gridDim.x > 1;

  ring.Initialize(kConsumers / kWarpSize);
  if (clustered && finishes && threadIdx.x == 0) {
    InitBarrier(mailbox.barrier, 1);
    ArriveExpecting(mailbox.barrier, MailboxBytes(tiling));
    PublishBarriers();
  }
  __syncthreads();
  if (clustered) ClusterArriveRelaxed();
  if (threadIdx.x >= kConsumers) {
    if (threadIdx.x == kConsumers)
      Produce<kLayout.Bytes()>(p, tiling, work, SharedAddress(shared), ring);
    return;
  }

  // The shuffle hides where the number came from. Otherwise ptxas saves registers by reading it
  // again in every turn of the loop, which is slow.
  const unsigned thread = __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x);
  const int warp = thread / kWarpSize;
  const int lane = thread % kWarpSize;
  LaneOutputs<T, kOctets> outputs(p, lane, work.first_tile * kTileRows + warp * kStripRows);
  if (clustered) ClusterWait();
  // Also in the blocks that read nothing: this wait sleeps, while one on a stage would take the
  // running kernel's issue slots.
  AwaitPredecessor();
  if (finishes) outputs.Load();
  __syncwarp();

  Quad quads[kOctets];
  Consume<T, kBits, kGroups>(work, warp, lane, shared, ring, quads);
  if (!finishes) return mailbox.Send(quads);
  outputs.Prepare();
  if (clustered) mailbox.AddReceived(quads);
  outputs.Finish(quads);
#endif
}

}  // namespace

void FewRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const Grid grid = {.blocks = HopperBlocks(params, tiling),
                     .threads = kConsumers + kWarpSize,
                     .shared_bytes = HopperSharedBytes(params.weights.layout, tiling),
                     .cluster_size = tiling.splits};
  WithType(params.weights.type, [&]<typename T>(T) {
    WithLayout(params.weights.layout, [&](auto bits, auto groups) {
      constexpr int kBits = decltype(bits)::value;
      constexpr int kGroups = decltype(groups)::value;
      Launch(queue,
             tiling.tokens <= 8 ? FewRowsKernel<T, kBits, kGroups, 1>
                                : FewRowsKernel<T, kBits, kGroups, 2>,
             grid, params, tiling);
    });
  });
}

}  // namespace nibble::cuda
