// Sampling as a chain of passes over the logits. In each, a block takes one slice of one row, and
// the row's last block to finish combines what the blocks found:
//
//   Summarize   the largest logits and the sum of exponentials. Greedy rows end here.
//   Narrow      three times for top_k and three for top_p: a radix search for the cutoff, which is
//               the greatest distance below the largest logit that the filter keeps.
//   Draw        the kept weight of each slice, then the token within one slice.
//
// Weights are summed as integers, so the order of atomic additions does not matter.
#include "kernels/cuda/sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kSampleThreads = 256;
constexpr int kLogitsPerThread = 16;
constexpr int kSliceSize = kSampleThreads * kLogitsPerThread;
static_assert(kMaxVocabSize <= kSampleThreads * kSliceSize, "a thread for each slice");

// A weight in fixed point. Each half of a slice's sum fits 32 bits, as shared atomics want.
using Mass = unsigned long long;
constexpr int kMassHalfBits = 19;
constexpr Mass kUnitMass = Mass{1} << (2 * kMassHalfBits);
static_assert((uint64_t{kSliceSize} << kMassHalfBits) <= UINT32_MAX);

// A distance is a float of no sign, so its 31 bits order as an integer. They are searched 11, 10
// and 10 at a time.
constexpr int kNumBins = 2048;
constexpr int kDigitBits = 10;
constexpr int kFirstShift = 2 * kDigitBits;
constexpr int kBinsPerThread = kNumBins / kSampleThreads;
constexpr uint32_t kLargestFiniteBits = 0x7F7FFFFF;

// A logit and its token in one number, which is greater for the greater logit, then the lower id.
using Rank = unsigned long long;
constexpr Rank kNoRank = 0;

__device__ Rank RankOf(float logit, int token) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum turns -0 into 0.
  return Rank{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(token);
}

__device__ int TokenOf(Rank rank) { return ~static_cast<uint32_t>(rank); }

__device__ float LogitOf(Rank rank) {
  const uint32_t bits = rank >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

// ---- The workspace: for each row a RowState, then a SliceState for each slice. ----

struct RowState {
  Mass bins[kNumBins];       // Zero between passes.
  unsigned finished_blocks;  // Zero between passes.
  bool settled;              // The row has its token.
  float raw_largest;
  float log_total;  // Of exp(raw logit - raw_largest).
  float largest;    // After adjustments.
  uint32_t cutoff;  // The bits of the greatest distance that is kept.
  uint32_t digits;  // Of the next cutoff, as far as the search has come.
  Mass missing;     // How much of the filter's mass lies at distances from `digits` on.
};

struct SliceState {
  float raw_largest;  // +infinity stands for NaN too.
  float total;        // Of exp(raw logit - raw_largest).
  Rank best;          // After adjustments.
  Mass kept;
  Rank top[kMaxTopLogprobs];
};

constexpr int NumSlices(int vocab_size) { return (vocab_size + kSliceSize - 1) / kSliceSize; }

constexpr size_t RowBytes(int num_slices) {
  return sizeof(RowState) + num_slices * sizeof(SliceState);
}

enum class Filter { kTopK, kTopP };

constexpr bool IsDrawn(const SampleRow& row) {
  return row.forced_token == kNoToken && row.temperature > 0;
}

constexpr bool Uses(const SampleRow& row, Filter filter, int vocab_size) {
  return IsDrawn(row) &&
         (filter == Filter::kTopK ? row.top_k > 0 && row.top_k < vocab_size : row.top_p < 1);
}

// ---- Reductions, whose result every thread of the block gets. ----

template <typename Value, typename Combine>
__device__ Value BlockReduce(Value value, Combine combine) {
  constexpr int kWarps = kSampleThreads / 32;
  __shared__ Value of_warp[kWarps];
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, mask));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

template <typename Value>
__device__ Value BlockMax(Value value) {
  return BlockReduce(value, [](Value a, Value b) { return max(a, b); });
}

template <typename Value>
__device__ Value BlockSum(Value value) {
  return BlockReduce(value, [](Value a, Value b) { return a + b; });
}

struct Crossing {
  int index;
  Mass missing;  // Of the target, before that index.
};

// Over the threads' masses end to end: the first at which the running sum reaches the target.
// That is target_of(the whole sum), held between 1 and the whole sum, which must not be 0.
template <int kCount, typename TargetOf>
__device__ Crossing FindCrossing(const Mass (&masses)[kCount], TargetOf target_of) {
  using Scan = cub::BlockScan<Mass, kSampleThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ Crossing crossing;
  Mass mine = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) mine += masses[i];
  Mass before = 0;
  Mass total = 0;
  Scan(storage).ExclusiveSum(mine, before, total);
  const Mass target = min(max(target_of(total), Mass{1}), total);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (before < target && target <= before + masses[i]) {
      crossing = {static_cast<int>(threadIdx.x) * kCount + i, target - before};
    }
    before += masses[i];
  }
  __syncthreads();
  return crossing;
}

// ---- One block's view of its row. ----

using Logits = float[kLogitsPerThread];

struct Row {
  const SampleParams& params;
  const SampleRow options;
  RowState& state;
  SliceState* slices;

  __device__ explicit Row(const SampleParams& params)
      : params(params),
        options(params.rows[blockIdx.y]),
        state(*reinterpret_cast<RowState*>(static_cast<char*>(params.workspace) +
                                           blockIdx.y * RowBytes(gridDim.x))),
        slices(reinterpret_cast<SliceState*>(&state + 1)) {}

  __device__ const float* RawLogits() const {
    return params.logits + static_cast<size_t>(blockIdx.y) * params.row_stride;
  }

  __device__ static int FirstToken(int slice) {
    return slice * kSliceSize + threadIdx.x * kLogitsPerThread;
  }

  // Past the vocabulary, logits are -infinity.
  __device__ void Load(int slice, Logits& logits) const {
    const int first = FirstToken(slice);
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; i += 4) {
      float4 four = {};
      if (first + i < params.vocab_size) {
        four = __ldca(reinterpret_cast<const float4*>(RawLogits() + first + i));
      }
      logits[i] = four.x;
      logits[i + 1] = four.y;
      logits[i + 2] = four.z;
      logits[i + 3] = four.w;
    }
    if (first + kLogitsPerThread <= params.vocab_size) return;
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      if (first + i >= params.vocab_size) logits[i] = -INFINITY;
    }
  }

  __device__ bool HasAdjustments() const {
    return options.adjustments_begin < options.adjustments_end;
  }

  __device__ bool HasMask() const { return options.mask_begin != kNoMask; }

  __device__ void Forbid(int slice, Logits& logits) const {
    static_assert(32 % kLogitsPerThread == 0, "a thread's bits lie in one word");
    const int first = FirstToken(slice);
    if (!HasMask() || first >= params.vocab_size) return;
    const uint32_t allowed = params.masks[options.mask_begin + first / 32] >> first % 32;
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      if ((allowed >> i & 1) == 0) logits[i] = -INFINITY;
    }
  }

  __device__ void ApplyAdjustments(int slice, Logits& logits) const {
    if (!HasAdjustments()) return;
    __shared__ float staged[kLogitsPerThread][kSampleThreads];
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) staged[i][threadIdx.x] = logits[i];
    __syncthreads();
    for (int i = options.adjustments_begin + threadIdx.x; i < options.adjustments_end;
         i += kSampleThreads) {
      const LogitAdjustment change = params.adjustments[i];
      const unsigned at = change.token - slice * kSliceSize;
      if (at >= kSliceSize) continue;
      float& logit = staged[at % kLogitsPerThread][at / kLogitsPerThread];
      const float penalized = logit > 0 ? logit / change.penalty : logit * change.penalty;
      logit = fminf(__fadd_rn(fminf(penalized, FLT_MAX), change.bias), FLT_MAX);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) logits[i] = staged[i][threadIdx.x];
  }

  // Every pass adjusts anew, which leaves the raw logit of the chosen token there to be read.
  __device__ void Adjust(int slice, Logits& logits) const {
    ApplyAdjustments(slice, logits);
    Forbid(slice, logits);
  }

  // True in the row's last block to call it, which then sees what the others wrote before.
  __device__ bool FinishBlock() const {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      unsigned earlier = 0;
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(&state.finished_blocks), "r"(gridDim.x - 1)
                   : "memory");
      last = earlier == gridDim.x - 1;
    }
    return __syncthreads_or(last);
  }

  __device__ float Logprob(float raw_logit) const {
    return raw_logit - state.raw_largest - state.log_total;
  }

  // One thread calls it.
  __device__ void Settle(int token) const {
    const bool scored = token != kNoToken && options.num_top_logprobs >= 0;
    params.tokens[blockIdx.y] = token;
    params.results[blockIdx.y].chosen = {token, scored ? Logprob(RawLogits()[token]) : 0};
  }
};

// Gives the mass of a logit under the filters that have been applied so far.
class Scales {
 public:
  __device__ explicit Scales(const Row& row)
      : largest_(row.state.largest),
        cutoff_(row.state.cutoff),
        min_p_(row.options.min_p),
        rate_(fminf(static_cast<float>(M_LOG2E) / row.options.temperature, FLT_MAX)) {}

  __device__ uint32_t DistanceBits(float logit) const {
    return __float_as_uint(fabsf(largest_ - logit));
  }

  __device__ Mass MassAt(uint32_t distance_bits) const {
    const float weight = exp2f(-__uint_as_float(distance_bits) * rate_);
    return distance_bits <= cutoff_ && weight >= min_p_ ? __float2ull_rn(weight * kUnitMass) : 0;
  }

 private:
  float largest_;
  uint32_t cutoff_;
  float min_p_;
  float rate_;
};

// ---- Summarize. ----

// This thread's greatest rank below `limit`.
__device__ Rank BestBelow(Rank limit, const Logits& logits, int vocab_size) {
  const int first = Row::FirstToken(blockIdx.x);
  Rank best = kNoRank;
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) {
    const Rank rank = RankOf(logits[i], first + i);
    if (rank < limit && first + i < vocab_size) best = max(best, rank);
  }
  return best;
}

// This thread's greatest rank, in fewer steps. A NaN outranks everything.
__device__ Rank BestOf(const Logits& logits) {
  float largest = logits[0];
#pragma unroll
  for (int i = 1; i < kLogitsPerThread; ++i) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(logits[i]));
  }
  int index = 0;
#pragma unroll
  for (int i = kLogitsPerThread - 1; i >= 0; --i) {
    if (logits[i] == largest) index = i;
  }
  return RankOf(largest, Row::FirstToken(blockIdx.x) + index);
}

__device__ void SummarizeRaw(const Row& row, const Logits& logits, float largest) {
  SliceState& slice = row.slices[blockIdx.x];
  float total = 0;
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) total += __expf(logits[i] - fmaxf(largest, -FLT_MAX));
  total = BlockSum(total);
  if (threadIdx.x == 0) slice.total = total;

  Rank taken = ~kNoRank;
  Rank mine = taken;
  for (int i = 0; i < row.options.num_top_logprobs; ++i) {
    if (mine == taken) mine = BestBelow(taken, logits, row.params.vocab_size);
    taken = BlockMax(mine);
    if (threadIdx.x == 0) slice.top[i] = taken;
  }
}

// Merges the slices' totals and lists of the largest, thread i holding slice i.
__device__ void MergeRaw(const Row& row, const SliceState* slice, float largest) {
  const float total = BlockSum(slice ? slice->total * expf(slice->raw_largest - largest) : 0);
  if (threadIdx.x == 0) {
    row.state.raw_largest = largest;
    row.state.log_total = logf(total);
  }
  __syncthreads();
  const int count = min(row.options.num_top_logprobs, row.params.vocab_size);
  int next = 0;
  for (int i = 0; i < count; ++i) {
    const Rank mine = slice ? slice->top[next] : kNoRank;
    if (BlockMax(mine) != mine) continue;
    row.params.results[blockIdx.y].top[i] = {TokenOf(mine), row.Logprob(LogitOf(mine))};
    ++next;
  }
}

__global__ void __launch_bounds__(kSampleThreads)
    SummarizeKernel(const __grid_constant__ SampleParams params) {
  const Row row(params);
  const bool scored = row.options.num_top_logprobs >= 0;
  AwaitPredecessor();
  AdmitSuccessor();
  Logits logits;
  row.Load(blockIdx.x, logits);
  Rank best = BlockMax(BestOf(logits));
  const float slice_largest = LogitOf(best);
  if (scored) SummarizeRaw(row, logits, slice_largest);
  if (row.HasAdjustments() || row.HasMask()) {
    row.Adjust(blockIdx.x, logits);
    best = BlockMax(BestOf(logits));
  }
  if (threadIdx.x == 0) {
    row.slices[blockIdx.x].raw_largest = slice_largest < INFINITY ? slice_largest : INFINITY;
    row.slices[blockIdx.x].best = best;
  }
  if (!row.FinishBlock()) return;

  const SliceState* slice = threadIdx.x < gridDim.x ? row.slices + threadIdx.x : nullptr;
  const float slices_largest = slice ? slice->raw_largest : -INFINITY;
  best = BlockMax(slice ? slice->best : kNoRank);
  const float raw_largest = BlockMax(slices_largest);
  if (scored && isfinite(raw_largest)) MergeRaw(row, slice, raw_largest);
  if (threadIdx.x != 0) return;

  const bool forced = row.options.forced_token != kNoToken;
  const bool failed = !isfinite(raw_largest) || (!forced && LogitOf(best) == -INFINITY);
  const bool settled = failed || !IsDrawn(row.options);
  row.state.settled = settled;
  row.state.largest = LogitOf(best);
  row.state.cutoff = kLargestFiniteBits;
  if (settled) row.Settle(failed ? kNoToken : forced ? row.options.forced_token : TokenOf(best));
}

// ---- Narrow. ----

// Adds the slice's mass to the row's bins, by the digit at `shift` of those distances that begin
// with the digits found so far. For top_k every token that is still kept weighs the same.
__device__ void CountDigits(const Row& row, const Logits& logits, Filter filter, int shift) {
  __shared__ uint32_t halves[2][kNumBins];
  const bool first = shift == kFirstShift;
  const uint32_t digits = first ? 0 : row.state.digits;
  const int num_bins = first ? kNumBins : 1 << kDigitBits;
  const Scales scales(row);
  for (int bin = threadIdx.x; bin < num_bins; bin += kSampleThreads) {
    halves[0][bin] = 0;
    halves[1][bin] = 0;
  }
  __syncthreads();
  // Neighbours at the same distance go in together, or equal logits would queue at one bin.
  uint32_t repeats = 0;
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) {
    const uint32_t distance = scales.DistanceBits(logits[i]);
    const uint32_t bin = (distance - digits) >> shift;
    repeats = i > 0 && logits[i] == logits[i - 1] ? repeats + 1 : 1;
    if (bin >= num_bins || (i + 1 < kLogitsPerThread && logits[i] == logits[i + 1])) continue;
    Mass mass = scales.MassAt(distance);
    if (filter == Filter::kTopK && mass != 0) mass = 1;
    const uint32_t low = mass % (1 << kMassHalfBits);
    const uint32_t high = mass >> kMassHalfBits;
    if (low != 0) atomicAdd(&halves[0][bin], low * repeats);
    if (high != 0) atomicAdd(&halves[1][bin], high * repeats);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < num_bins; bin += kSampleThreads) {
    const Mass mass = halves[0][bin] + (Mass{halves[1][bin]} << kMassHalfBits);
    if (mass != 0) atomicAdd(&row.state.bins[bin], mass);
  }
}

__global__ void __launch_bounds__(kSampleThreads)
    NarrowKernel(const __grid_constant__ SampleParams params, Filter filter, int shift) {
  const Row row(params);
  AwaitPredecessor();
  AdmitSuccessor();
  if (!Uses(row.options, filter, params.vocab_size)) return;
  Logits logits;
  row.Load(blockIdx.x, logits);
  if (row.state.settled) return;
  row.Adjust(blockIdx.x, logits);
  CountDigits(row, logits, filter, shift);
  if (!row.FinishBlock()) return;

  const bool first = shift == kFirstShift;
  const uint32_t digits = first ? 0 : row.state.digits;
  const Mass missing = row.state.missing;
  Mass* bins = row.state.bins + threadIdx.x * kBinsPerThread;
  Mass masses[kBinsPerThread];
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) masses[i] = bins[i];
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (masses[i] != 0) bins[i] = 0;
  }
  const Crossing crossing = FindCrossing(masses, [&](Mass total) -> Mass {
    if (!first) return missing;
    if (filter == Filter::kTopK) return row.options.top_k;
    return __double2ull_ru(static_cast<double>(row.options.top_p) * total);
  });
  if (threadIdx.x != 0) return;
  row.state.digits = digits + (crossing.index << shift);
  row.state.missing = crossing.missing;
  if (shift == 0) row.state.cutoff = digits + crossing.index;
}

// ---- Draw. ----

__device__ void WeighSlice(const Row& row, int slice, Mass (&masses)[kLogitsPerThread]) {
  Logits logits;
  row.Load(slice, logits);
  const Scales scales(row);
  row.Adjust(slice, logits);
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) {
    masses[i] = scales.MassAt(scales.DistanceBits(logits[i]));
  }
}

__global__ void __launch_bounds__(kSampleThreads)
    DrawKernel(const __grid_constant__ SampleParams params) {
  const Row row(params);
  AwaitPredecessor();
  AdmitSuccessor();
  if (!IsDrawn(row.options)) return;
  Mass masses[kLogitsPerThread];
  const bool settled = row.state.settled;
  WeighSlice(row, blockIdx.x, masses);
  if (settled) return;
  Mass kept = 0;
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) kept += masses[i];
  kept = BlockSum(kept);
  if (threadIdx.x == 0) row.slices[blockIdx.x].kept = kept;
  if (!row.FinishBlock()) return;

  const Mass of_slice[] = {threadIdx.x < gridDim.x ? row.slices[threadIdx.x].kept : 0};
  const Crossing slice = FindCrossing(of_slice, [&](Mass total) {
    return __double2ull_rd(static_cast<double>(row.options.uniform) * total) + 1;
  });
  WeighSlice(row, slice.index, masses);
  const Crossing token = FindCrossing(masses, [&](Mass) { return slice.missing; });
  if (threadIdx.x == 0) row.Settle(slice.index * kSliceSize + token.index);
}

}  // namespace

size_t SampleWorkspaceBytes(int max_rows, int vocab_size) {
  if (vocab_size < 1 || vocab_size > kMaxVocabSize) {
    throw std::invalid_argument("GPU sampling needs a vocabulary of 1 to " +
                                std::to_string(kMaxVocabSize) + " tokens, not " +
                                std::to_string(vocab_size));
  }
  return max_rows * RowBytes(NumSlices(vocab_size));
}

void Sample(const Queue& queue, const SampleParams& params, std::span<const SampleRow> host_rows) {
  if (host_rows.empty()) return;
  const Grid grid = {dim3(NumSlices(params.vocab_size), host_rows.size()), kSampleThreads};
  Launch(queue, SummarizeKernel, grid, params);
  for (const Filter filter : {Filter::kTopK, Filter::kTopP}) {
    const auto uses = [&](const SampleRow& row) { return Uses(row, filter, params.vocab_size); };
    if (std::none_of(host_rows.begin(), host_rows.end(), uses)) continue;
    for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
      Launch(queue, NarrowKernel, grid, params, filter, shift);
    }
  }
  if (std::any_of(host_rows.begin(), host_rows.end(), IsDrawn)) {
    Launch(queue, DrawKernel, grid, params);
  }
}

}  // namespace nibble::cuda
