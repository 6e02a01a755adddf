// Finishing a run of neighbouring outputs of one row: what each kind of LinearOutput means.
#pragma once

#include "kernels/cuda/attention/fp8.cuh"
#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

// Two or eight neighbouring values, which move by the widest loads and stores.
template <int kCount>
struct alignas(kCount == 2 ? 8 : 16) Run {
  float values[kCount];

  __device__ static Run Load(const float* from) { return *reinterpret_cast<const Run*>(from); }
  __device__ void Store(float* to) const { *reinterpret_cast<Run*>(to) = *this; }
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ Run operator+(Run other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other[i] += values[i];
    return other;
  }

  __device__ Run operator*(Run other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other[i] *= values[i];
    return other;
  }

  __device__ Run operator*(float factor) const {
    Run scaled;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled[i] = values[i] * factor;
    return scaled;
  }

  __device__ float SumOfSquares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += values[i] * values[i];
    return sum;
  }

  // Each pair of neighbours turns by the cosine and sine in the same places of `turns`.
  __device__ Run Turned(const Run& turns) const {
    Run turned;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      turned[i] = values[i] * turns[i] - values[i + 1] * turns[i + 1];
      turned[i + 1] = values[i + 1] * turns[i] + values[i] * turns[i + 1];
    }
    return turned;
  }

  template <typename T>
  __device__ void StoreAs(T* to) const {
    if constexpr (kCount == 2) {
      *reinterpret_cast<uint32_t*>(to) = PackPair<T>(values[0], values[1]);
    } else {
      *reinterpret_cast<uint4*>(to) = {
          PackPair<T>(values[0], values[1]), PackPair<T>(values[2], values[3]),
          PackPair<T>(values[4], values[5]), PackPair<T>(values[6], values[7])};
    }
  }

  __device__ void StoreAsFp8(void* to) const {
    const auto pair = [&](int i) { return PackFp8Pair(values[i], values[i + 1]); };
    if constexpr (kCount == 2) {
      *static_cast<uint16_t*>(to) = pair(0);
    } else {
      *static_cast<uint2*>(to) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
  }
};

using Octet = Run<8>;

// The sum over the lanes that differ only in the bits from `lowest` up to below `end`.
__device__ inline float SumOverLanes(float value, int end, int lowest = 1) {
  for (int distance = end / 2; distance >= lowest; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__device__ inline void AddSquares(const NormInput& norm, int row, float squares) {
  atomicAdd(norm.square_sums + row, __float2ull_rn(squares * (1 / kSquareSumUnit)));
}

// What ends the norm of a row of the layer's input, if one was started.
__device__ inline float NormFactor(const LinearParams& layer, SquareSum square_sum) {
  const float mean = __fdividef(square_sum * kSquareSumUnit, layer.weights.cols);
  return layer.square_sums != nullptr ? layer.gain_scale * rsqrtf(mean + layer.epsilon) : 1;
}

template <typename T>
__device__ inline T* AddressIn(const Activations& activations, int row, int col) {
  return static_cast<T*>(activations.data) + activations.Index(row, col);
}

__device__ inline float Activate(Activation activation, float x) {
  // GELU's 0.5 (1 + tanh(u)) is the sigmoid of 2u.
  const float gate = activation == Activation::kSilu ? x : x * (1.59576912F + 0.07135482F * x * x);
  return __fdividef(x, 1 + __expf(-gate));
}

// A place in the heads of an AttentionInput: query heads, then key heads, then value heads.
struct HeadPlace {
  int head;
  int dim;

  __device__ bool Turns(const AttentionInput& in) const {
    return head < in.num_heads + in.cache.num_kv_heads;
  }

  template <int kCount>
  __device__ Run<kCount> LoadTurns(const AttentionInput& in, int row) const {
    return Run<kCount>::Load(reinterpret_cast<const float*>(in.turns) + row * in.cache.head_dim +
                             dim);
  }

  // Null for the keys and values of a row that has no slot.
  template <typename T>
  __device__ void* Address(const AttentionInput& in, int row, int slot) const {
    const KvCache& cache = in.cache;
    if (head < in.num_heads) {
      return static_cast<T*>(in.queries) +
             (static_cast<size_t>(row) * in.num_heads + head) * cache.head_dim + dim;
    }
    if (slot < 0) return nullptr;
    const int kv_head = head - in.num_heads - (Turns(in) ? 0 : cache.num_kv_heads);
    const KvPart part = Turns(in) ? KvPart::kKeys : KvPart::kValues;
    return static_cast<uint8_t*>(cache.data) +
           cache.Index(slot / kPageSize, kv_head, part, slot % kPageSize, dim) *
               cache.ElementBytes();
  }

  // `to` is what Address gave.
  template <typename T, int kCount>
  __device__ void Store(const AttentionInput& in, const Run<kCount>& run, void* to) const {
    if (in.cache.fp8 && head >= in.num_heads) return run.StoreAsFp8(to);
    run.StoreAs(static_cast<T*>(to));
  }
};

// Finishes outputs [col, col + kCount) of any row, in three steps. The first two need no sums, so a
// kernel takes them as early as it has registers for.
template <typename T, int kCount>
class Finisher {
 public:
  using Kind = LinearOutput::Kind;
  using Values = Run<kCount>;

  struct Operands {
    Values run;  // The residual, or the turns.
    SquareSum square_sum;
    int slot;
  };

  struct Pending {
    Values run;
    float factor;
    void* destination;  // Null when nothing is to be written.
  };

  __device__ Finisher(const LinearParams& params, int col) : p_(params), col_(col) {
    if (p_.out.kind == Kind::kAttention) {
      const unsigned head_dim = p_.out.attention.cache.head_dim;
      place_ = {static_cast<int>(col / head_dim) + p_.out.attention.first_head,
                static_cast<int>(col % head_dim)};
    }
    if (p_.out.kind == Kind::kResidual && exists())
      gain_ = Values::Load(p_.out.residual.norm.gain + col);
  }

  __device__ bool exists() const { return col_ < p_.weights.rows; }

  // Slots belong to the step, so they may be read before the previous kernel has ended.
  __device__ int LoadSlot(int row) const {
    return p_.out.kind == Kind::kAttention ? p_.out.attention.slots[row] : 0;
  }

  __device__ Values LoadRun(int row) const {
    if (p_.out.kind == Kind::kResidual) return Values::Load(Residual(row));
    if (p_.out.kind == Kind::kAttention) return place_.LoadTurns<kCount>(p_.out.attention, row);
    return {};
  }

  __device__ Operands Load(int row) const {
    return {LoadRun(row), p_.square_sums != nullptr ? p_.square_sums[row] : 0, LoadSlot(row)};
  }

  __device__ float Factor(SquareSum square_sum) const { return NormFactor(p_, square_sum); }

  __device__ Values Bias() const {
    return p_.bias != nullptr ? Values::Load(p_.bias + col_) : Values{};
  }

  __device__ Pending Prepare(int row, const Operands& operands) const {
    return {operands.run, Factor(operands.square_sum), Destination(row, operands.slot)};
  }

  // Returns what the outputs add to the row's sum of squares.
  __device__ float Finish(int row, Values sums, const Pending& pending) const {
    if (pending.destination == nullptr) return 0;
    T* to = static_cast<T*>(pending.destination);
    sums = sums * pending.factor;
    if (p_.bias != nullptr) sums = sums + Bias();
    if (p_.out.kind == Kind::kResidual) {
      sums = sums + pending.run;
      (sums * gain_).StoreAs(to);
      sums.Store(Residual(row));
      return sums.SumOfSquares();
    }
    if (p_.out.kind == Kind::kGated) {
      StoreGated(sums, to);
    } else if (p_.out.kind == Kind::kAttention) {
      const AttentionInput& in = p_.out.attention;
      place_.Store<T>(in, place_.Turns(in) ? sums.Turned(pending.run) : sums, to);
    } else {
      sums.Store(static_cast<float*>(pending.destination));
    }
    return 0;
  }

  __device__ T* GatedAddress(int row) const {
    return AddressIn<T>(p_.out.gated.out, row, col_ / 2);
  }

  __device__ void* Destination(int row, int slot) const {
    const LinearOutput& out = p_.out;
    if (out.kind == Kind::kResidual) return AddressIn<T>(out.residual.norm.scaled, row, col_);
    if (out.kind == Kind::kGated) return GatedAddress(row);
    if (out.kind == Kind::kAttention) return place_.Address<T>(out.attention, row, slot);
    return out.floats.data + static_cast<size_t>(row) * out.floats.row_stride + col_;
  }

  __device__ void StoreGated(const Values& sums, T* to) const {
    const auto gated = [&](int i) {
      return Activate(p_.out.gated.activation, sums[2 * i]) * sums[2 * i + 1];
    };
    if constexpr (kCount == 2) {
      *to = T(gated(0));
    } else {
      *reinterpret_cast<uint2*>(to) = {PackPair<T>(gated(0), gated(1)),
                                       PackPair<T>(gated(2), gated(3))};
    }
  }

 private:
  __device__ float* Residual(int row) const {
    return p_.out.residual.residual + static_cast<size_t>(row) * p_.weights.rows + col_;
  }

  const LinearParams& p_;
  int col_;
  HeadPlace place_ = {};
  Values gain_ = {};
};

}  // namespace nibble::cuda
