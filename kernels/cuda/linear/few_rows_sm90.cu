// The Hopper linear kernel for up to 16 rows, where a layer is a stream of weights and what counts
// is the delay from the last weight to the next kernel's first product. So each warp runs on its
// own: it works out where its outputs go while the first activations arrive, multiplies one strip
// with mma.sync, and finishes its sums in the registers that hold them. In a cluster, the other
// blocks send their sums to the first.
#include "kernels/cuda/linear/expand.cuh"
#include "kernels/cuda/linear/finish.cuh"
#include "kernels/cuda/linear/pipeline_sm90.cuh"

namespace nibble::cuda {
namespace {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// A lane's sums for 8 tokens: x and z are two outputs of one token, y and w of the next.
template <int kOctets>
struct LaneSums {
  float4 octets[kOctets] = {};

  __device__ Run<2> OfToken(int i) const {
    const float4& sums = octets[i / 2];
    return i % 2 == 0 ? Run<2>{sums.x, sums.z} : Run<2>{sums.y, sums.w};
  }
};

// With one scale for the whole block, it is cheaper to apply it to the sums than to the weights.
template <typename T, int kBits, int kGroups, int kOctets>
__device__ void MultiplyBlock(const Strip<T, kBits, kGroups>& strip,
                              const uint32_t (&lines)[kOctets], uint32_t tokens, int panel_bytes,
                              LaneSums<kOctets>& sums) {
  constexpr bool kScalesSums = kGroups == 1;
  // Two chains of dependent products: one for each octet, or for each step.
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
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float4& total = sums.octets[i % kOctets];
    total.x += chains[i].x * scales.x;
    total.y += chains[i].y * scales.x;
    total.z += chains[i].z * scales.y;
    total.w += chains[i].w * scales.y;
  }
}

template <typename T, int kBits, int kGroups, int kOctets>
__device__ LaneSums<kOctets> Consume(const BlockWork& work, int tiles, const uint8_t* shared,
                                     Ring ring) {
  using WarpStrip = Strip<T, kBits, kGroups>;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // Where this lane points ldmatrix. A stage holds only the tokens that exist.
  uint32_t lines[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int token = min(octet * 8 + lane % 8, work.num_tokens - 1);
    lines[octet] = token * 128 + (lane / 8 ^ token % 8) * 16;
  }
  const uint8_t* weights = shared + work.weights_offset + warp / 4 * WarpStrip::kBlockBytes;
  LaneSums<kOctets> sums;
#pragma unroll 1
  for (int block = 0; block < work.num_blocks; ++block, ring.Advance()) {
    AwaitPhase(ring.Filled(ring.stage), ring.lap);
    const WarpStrip strip(weights + ring.stage * tiles * WarpStrip::kBlockBytes, warp % 4, lane);
    MultiplyBlock(strip, lines, SharedAddress(shared) + ring.stage * work.token_bytes,
                  work.token_bytes / 2, sums);
    if (lane == 0) Arrive(ring.Drained(ring.stage));
  }
  return sums;
}

// The first block's mailbox: [other block][octet][consumer thread].
struct Mailbox {
  float4* slots;
  uint32_t barrier;
  int threads;

  template <int kOctets>
  __device__ void Send(const LaneSums<kOctets>& sums) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float4* slot = slots + ((blockIdx.x - 1) * kOctets + octet) * threads + threadIdx.x;
      SendToPeer(PeerAddress(SharedAddress(slot), 0), sums.octets[octet], PeerAddress(barrier, 0));
    }
  }

  template <int kOctets>
  __device__ void AddReceived(LaneSums<kOctets>& sums) const {
    AwaitPhase(barrier, 0);
    const float4* slot = slots + threadIdx.x;
#pragma unroll 2
    for (int other = 1; other < gridDim.x; ++other) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet, slot += threads) {
        float4& total = sums.octets[octet];
        total = {total.x + slot->x, total.y + slot->y, total.z + slot->z, total.w + slot->w};
      }
    }
  }
};

#endif

template <typename T, int kBits, int kGroups, int kOctets>
__global__ void __maxnreg__(kOctets == 1 ? 56 : 80)
    FewRowsKernel(const __grid_constant__ LinearParams p, const LinearTiling tiling) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  constexpr BlockLayout kLayout = {kBits, kGroups};
  extern __shared__ __align__(128) uint8_t shared[];
  const BlockWork work(p, tiling, tiling.tokens);
  const int threads = tiling.tiles * 4 * kWarpSize;
  uint8_t* after_stages = shared + tiling.stages * StageBytes(kLayout, tiling.tokens, tiling.tiles);
  const Ring ring = {SharedAddress(after_stages + MailboxBytes(tiling)), tiling.stages};
  const Mailbox mailbox = {reinterpret_cast<float4*>(after_stages), ring.Filled(ring.stages),
                           threads};
  const bool finishes = blockIdx.x == 0;
  const bool clustered = gridDim.x > 1;

  ring.Initialize(tiling.tiles * 4);
  if (clustered && finishes && threadIdx.x == 0) {
    InitBarrier(mailbox.barrier, 1);
    ArriveExpecting(mailbox.barrier, MailboxBytes(tiling));
    PublishBarriers();
  }
  __syncthreads();
  if (clustered) ClusterArriveRelaxed();
  if (threadIdx.x >= threads) {
    if (threadIdx.x == threads)
      Produce<kLayout.Bytes()>(p, tiling, work, SharedAddress(shared), ring);
    return;
  }

  const int lane = threadIdx.x % kWarpSize;
  const int col = work.first_tile * kTileRows + threadIdx.x / kWarpSize * kStripRows + lane / 4 * 2;
  const auto row = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
  using PairFinisher = Finisher<T, 2>;
  const PairFinisher finisher(p, col);
  typename PairFinisher::Pending pending[2 * kOctets] = {};
  if (clustered) ClusterWait();
  // Also where it reads nothing: this wait sleeps, while one on a stage would take the running
  // kernel's issue slots.
  AwaitPredecessor();
  if (finishes && finisher.exists()) {
    typename PairFinisher::Operands operands[2 * kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) operands[i] = finisher.Load(min(row(i), p.num_rows - 1));
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      if (row(i) < p.num_rows) pending[i] = finisher.Prepare(row(i), operands[i]);
    }
  }
  __syncwarp();
  if (tiling.trace) {
    if (threadIdx.x == 0) Trace(tiling, 1);
    AwaitPhase(ring.Filled(0), 0);
    if (threadIdx.x == 0) Trace(tiling, 3);
  }  // TRACE

  LaneSums<kOctets> sums = Consume<T, kBits, kGroups, kOctets>(work, tiling.tiles, shared, ring);
  if (threadIdx.x == 0) Trace(tiling, 5);  // TRACE
  if (!finishes) return mailbox.Send(sums);
  if (clustered) mailbox.AddReceived(sums);

  float squares[2 * kOctets];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i)
    squares[i] = finisher.Finish(row(i), sums.OfToken(i), pending[i]);
  if (p.out.kind == LinearOutput::Kind::kResidual) {
    // Lanes 4i to 4i + 3 take token i of each lane's tokens, so that one atomic serves all rows.
    float own = 0;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const float total = SumOverLanes(squares[i], kWarpSize, 4);
      if (lane / 4 == i) own = total;
    }
    if (row(lane / 4) < p.num_rows) AddSquares(p.out.residual.norm, row(lane / 4), own);
  }
  if (threadIdx.x == 0) Trace(tiling, 6);  // TRACE
#endif
}

}  // namespace

void FewRowsLinear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  const Grid grid = {.blocks = HopperBlocks(params, tiling),
                     .threads = (tiling.tiles * 4 + 1) * kWarpSize,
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
