// The end of both linear kernels. The sums leave the tensor cores' layout through shared memory,
// and each thread then finishes the same eight outputs of several rows.
#pragma once

#include "kernels/cuda/linear/kernels.h"
#include "kernels/cuda/linear/octets.cuh"

namespace nibble::cuda {

// Writes a warp's sums for one strip into staged[token][output].
template <int kSums>
__device__ inline void StageSums(const float (&sums)[kSums], float* staged, int row_floats,
                                 int strip, int lane) {
  float* corner = staged + lane % 4 * 2 * row_floats + strip * kStripRows + lane / 4;
#pragma unroll
  for (int i = 0; i < kSums; ++i)
    corner[(i / 4 * 8 + i % 2) * row_floats + i % 4 / 2 * 8] = sums[i];
}

// The part of a block's sums that one thread finishes: `octet` of tokens first_token + i * step.
struct EpilogueShare {
  int first_row;   // The block's, in the whole input.
  int first_col;   // The block's, in the whole output.
  int num_tokens;  // The block's tokens that exist.
  int octets;      // In a row of the block; a power of two for a ResidualOutput.
  int octet;
  int first_token;  // Below step.
  int step;
};

// What finishing a row needs from global memory.
struct RowOperands {
  Octet octet;  // The residual, or the turns.
  SquareSum square_sum;
  int slot;
};

// Rows are taken kBatch at a time, so that their loads overlap.
template <typename T, int kBatch>
class Epilogue {
 public:
  using Kind = LinearOutput::Kind;

  // Starts the first loads, which then overlap the barriers before Finish.
  __device__ Epilogue(const LinearParams& params, const EpilogueShare& share)
      : p_(params), share_(share), col_(share.first_col + share.octet * 8) {
    if (p_.out.kind == Kind::kAttention) {
      head_ = col_ / p_.out.attention.cache.head_dim;
      dim_ = col_ % p_.out.attention.cache.head_dim;
    }
    if (p_.out.kind == Kind::kResidual && col_ < p_.weights.rows) {
      gain_ = Octet::Load(p_.out.residual.norm.gain + col_);
    }
    LoadBatch(0);
  }

  // `gather(token)` gives this thread's sums for a token of the block.
  template <typename Gather>
  __device__ void Finish(Gather gather) {
#pragma unroll 1
    for (int base = 0; base < share_.num_tokens; base += kBatch * share_.step) {
      if (base > 0) LoadBatch(base);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = Token(base, i);
        const int row = share_.first_row + token;
        float squares = 0;
        if (Exists(token)) squares = FinishRow(row, gather(token), operands_[i]);
        if (p_.out.kind != Kind::kResidual) continue;
        squares = SumOverLanes(squares, share_.octets);
        if (share_.octet == 0 && Exists(token)) {
          atomicAdd(p_.out.residual.norm.square_sums + row, ToSquareSum(squares));
        }
      }
    }
  }

 private:
  __device__ int Token(int base, int i) const {
    return base + i * share_.step + share_.first_token;
  }

  __device__ bool Exists(int token) const {
    return token < share_.num_tokens && col_ < p_.weights.rows;
  }

  __device__ float* Residual(int row) const {
    return p_.out.residual.residual + static_cast<size_t>(row) * p_.weights.rows + col_;
  }

  __device__ void LoadBatch(int base) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!Exists(Token(base, i))) continue;
      const int row = share_.first_row + Token(base, i);
      if (p_.square_sums != nullptr) operands_[i].square_sum = p_.square_sums[row];
      if (p_.out.kind == Kind::kResidual) operands_[i].octet = Octet::Load(Residual(row));
      if (p_.out.kind == Kind::kAttention) {
        operands_[i].octet = LoadTurns(p_.out.attention, row, dim_);
        operands_[i].slot = p_.out.attention.slots[row];
      }
    }
  }

  // Returns what the outputs add to the row's sum of squares.
  __device__ float FinishRow(int row, Octet sums, const RowOperands& operands) const {
    if (p_.square_sums != nullptr) {
      const float mean = __fdividef(operands.square_sum * kSquareSumUnit, p_.weights.cols);
      const float factor = rsqrtf(mean + p_.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] *= factor;
    }
    if (p_.bias != nullptr) {
      const auto* bias = reinterpret_cast<const float4*>(p_.bias + col_);
      sums.Add(__ldg(bias), __ldg(bias + 1));
    }
    switch (p_.out.kind) {
      case Kind::kFloat:
        sums.Store(p_.out.floats.data + static_cast<size_t>(row) * p_.out.floats.row_stride + col_);
        break;
      case Kind::kGated:
        StoreGated<T>(p_.out.gated, row, col_, sums);
        break;
      case Kind::kAttention:
        StoreHead<T>(p_.out.attention, row, operands.slot, head_, dim_, sums, operands.octet);
        break;
      case Kind::kResidual:
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] += operands.octet[i];
        sums.Store(Residual(row));
        StoreScaled<T>(p_.out.residual.norm, row, col_, sums, gain_);
        return sums.SumOfSquares();
    }
    return 0;
  }

  const LinearParams& p_;
  EpilogueShare share_;
  int col_;
  int head_;
  int dim_;
  Octet gain_;
  RowOperands operands_[kBatch];
};

}  // namespace nibble::cuda
