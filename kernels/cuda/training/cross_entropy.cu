// A block takes one row in two passes: the softmax's sum, and then the gradients. In between, the
// row waits in shared memory, and what does not fit there in L2, so memory is read once. Each
// thread takes back only what it put there itself.
#include <algorithm>
#include <cfloat>

#include "kernels/cuda/attention/common.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/training/cross_entropy.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxRowThreads = 1024;
// An octet is eight logits. With this many loads a thread, 64 KB are in flight on each SM.
constexpr int kOctetsInFlight = 4;
constexpr int kHopperRowBytes = 224 * 1024;
constexpr int kPortableRowBytes = 96 * 1024;
static_assert(kPortableRowBytes < kPortableSharedBytes);

__device__ float ExpOf(float x) { return Exp2(x * static_cast<float>(M_LOG2E)); }

__device__ float FloatOf(uint16_t bits) { return UnpackPair<nv_bfloat16>(bits).x; }

__device__ uint16_t BitsOf(float value) { return PackPair<nv_bfloat16>(value, 0); }

struct alignas(16) Octet {
  uint32_t pairs[4];
};

// The sum of exp(logit - largest) over some logits.
struct SoftmaxSum {
  float largest = -FLT_MAX;  // Finite, so that a logit of -inf weighs 0.
  float total = 0;

  __device__ void Raise(float logit) {
    const float top = fmaxf(largest, logit);
    total *= ExpOf(largest - top);
    largest = top;
  }

  __device__ float Weight(float logit) const { return ExpOf(logit - largest); }

  __device__ void Add(const Octet& octet) {
    const auto* pairs = reinterpret_cast<const nv_bfloat162*>(octet.pairs);
    const nv_bfloat162 top = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
    Raise(fmaxf(__low2float(top), __high2float(top)));
#pragma unroll
    for (const uint32_t pair : octet.pairs) {
      const float2 logits = UnpackPair<nv_bfloat16>(pair);
      total += Weight(logits.x) + Weight(logits.y);
    }
  }

  __device__ void JoinLanes() {
    float top = largest;
    for (int width = 1; width < kWarpSize; width *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, width));
    }
    Raise(top);
    for (int width = 1; width < kWarpSize; width *= 2) {
      total += __shfl_xor_sync(kAllLanes, total, width);
    }
  }

  __device__ void JoinBlock() {
    __shared__ float2 of_warps[kMaxRowThreads / kWarpSize];
    JoinLanes();
    if (Lane() == 0) of_warps[threadIdx.x / kWarpSize] = {largest, total};
    __syncthreads();
    *this = {};
    if (Lane() < blockDim.x / kWarpSize) *this = {of_warps[Lane()].x, of_warps[Lane()].y};
    JoinLanes();
  }
};

// A row is aligned octets between a few loose columns. Where its matrices disagree on which octets
// are aligned, all columns are loose.
class LossRow {
 public:
  __device__ LossRow(const CrossEntropyParams& params, Octet* kept, int num_kept)
      : logits_(RowOf(params.logits)),
        incoming_(RowOf(params.incoming)),
        gradients_(RowOf(params.gradients)),
        kept_(kept),
        num_kept_(num_kept) {
    const auto phase = [](const uint16_t* row) { return reinterpret_cast<uintptr_t>(row) % 16; };
    const auto agrees = [&](const uint16_t* row) { return !row || phase(row) == phase(logits_); };
    lead_ = min(static_cast<int>(16 - phase(logits_)) % 16 / 2, params.vocab_size);
    num_octets_ = agrees(incoming_) && agrees(gradients_) ? (params.vocab_size - lead_) / 8 : 0;
    num_loose_ = params.vocab_size - 8 * num_octets_;
  }

  __device__ float Logit(int col) const { return FloatOf(logits_[col]); }
  __device__ float Incoming(int col) const { return incoming_ ? FloatOf(incoming_[col]) : 0; }
  __device__ void SetGradient(int col, float value) const { gradients_[col] = BitsOf(value); }

  __device__ SoftmaxSum Sum() const {
    SoftmaxSum sum;
    for (int first = threadIdx.x; first < num_octets_; first += kOctetsInFlight * blockDim.x) {
      Octet octets[kOctetsInFlight];
      ForBatch(first, [&](int slot, int i) { octets[slot] = Octets(logits_)[i]; });
      ForBatch(first, [&](int slot, int i) {
        if (i < num_kept_) kept_[i] = octets[slot];
        sum.Add(octets[slot]);
      });
    }
    ForLooseColumns([&](int col) {
      sum.Raise(Logit(col));
      sum.total += sum.Weight(Logit(col));
    });
    sum.JoinBlock();
    return sum;
  }

  // Writes incoming + factor * weight. It goes backward, since what was read last is most likely
  // still in L2.
  __device__ void WriteGradients(const SoftmaxSum& sum, float factor) const {
    const int batch = kOctetsInFlight * blockDim.x;
    for (int first = num_octets_ / batch * batch + threadIdx.x; first >= 0; first -= batch) {
      Octet logits[kOctetsInFlight];
      Octet results[kOctetsInFlight] = {};
      ForBatch(first, [&](int slot, int i) {
        logits[slot] = *(i < num_kept_ ? kept_ + i : Octets(logits_) + i);
        if (incoming_) results[slot] = Octets(incoming_)[i];
      });
      ForBatch(first, [&](int slot, int i) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const float2 x = UnpackPair<nv_bfloat16>(logits[slot].pairs[pair]);
          const float2 in = UnpackPair<nv_bfloat16>(results[slot].pairs[pair]);
          results[slot].pairs[pair] = PackPair<nv_bfloat16>(fmaf(factor, sum.Weight(x.x), in.x),
                                                            fmaf(factor, sum.Weight(x.y), in.y));
        }
        Octets(gradients_)[i] = results[slot];
      });
    }
    ForLooseColumns(
        [&](int col) { SetGradient(col, fmaf(factor, sum.Weight(Logit(col)), Incoming(col))); });
  }

  __device__ void PassIncomingOn() const {
    for (int i = threadIdx.x; i < num_octets_; i += blockDim.x) {
      Octets(gradients_)[i] = incoming_ ? Octets(incoming_)[i] : Octet{};
    }
    ForLooseColumns([&](int col) { SetGradient(col, Incoming(col)); });
  }

 private:
  __device__ static uint16_t* RowOf(const Matrix& matrix) {
    return matrix.data ? matrix.Row(blockIdx.x) : nullptr;
  }

  __device__ Octet* Octets(uint16_t* row) const { return reinterpret_cast<Octet*>(row + lead_); }

  // Calls visit(slot, octet) for this thread's octets from `first` on.
  template <typename Visit>
  __device__ void ForBatch(int first, Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kOctetsInFlight; ++slot) {
      const int octet = first + slot * blockDim.x;
      if (octet < num_octets_) visit(slot, octet);
    }
  }

  template <typename Visit>
  __device__ void ForLooseColumns(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < num_loose_; i += blockDim.x) {
      visit(i < lead_ ? i : i + 8 * num_octets_);
    }
  }

  uint16_t* const logits_;
  uint16_t* const incoming_;
  uint16_t* const gradients_;
  Octet* const kept_;
  const int num_kept_;
  int lead_;  // The loose columns before the first octet.
  int num_octets_;
  int num_loose_;
};

__device__ void ReportRow(const CrossEntropyParams& params, float loss, bool correct) {
  if (threadIdx.x > 0) return;
  if (params.losses) params.losses[blockIdx.x] = loss;
  if (params.correct) params.correct[blockIdx.x] = correct;
}

__global__ void __launch_bounds__(kMaxRowThreads)
    CrossEntropyKernel(const __grid_constant__ CrossEntropyParams params, int num_kept) {
  extern __shared__ Octet kept_octets[];
  AwaitPredecessor();
  AdmitSuccessor();
  const LossRow row(params, kept_octets, num_kept);
  const int label = params.labels[blockIdx.x];
  if (label == kIgnoredLabel) {
    ReportRow(params, 0, false);
    if (params.gradients.data) row.PassIncomingOn();
    return;
  }

  // The gradients may overwrite both.
  const float logit = row.Logit(label);
  const float incoming = row.Incoming(label);
  const SoftmaxSum sum = row.Sum();
  ReportRow(params, sum.largest - logit + logf(sum.total), logit >= sum.largest && sum.total > 0);
  if (!params.gradients.data) return;
  row.WriteGradients(sum, params.scale / sum.total);
  __syncthreads();
  if (threadIdx.x == 0) {
    row.SetGradient(label, incoming + params.scale * (sum.Weight(logit) / sum.total - 1));
  }
}

}  // namespace

void CrossEntropy(const Queue& queue, const CrossEntropyParams& params) {
  if (params.num_rows == 0) return;
  const int limit = queue.arch == Arch::kHopper ? kHopperRowBytes : kPortableRowBytes;
  const int bytes = params.gradients.data ? std::min(params.vocab_size / 8 * 16, limit) : 0;
  // Where two rows fit on an SM, one can read while the other writes.
  const int threads = 2 * bytes <= limit ? kMaxRowThreads / 2 : kMaxRowThreads;
  Launch(queue, CrossEntropyKernel, {dim3(params.num_rows), threads, bytes}, params, bytes / 16);
}

}  // namespace nibble::cuda
