// The end of the linear kernels that hold many sums. The sums leave the tensor cores' layout
// through shared memory, and each thread then finishes the same eight outputs of several rows.
#pragma once

#include "kernels/cuda/linear/finish.cuh"
#include "kernels/cuda/linear/kernels.h"

namespace nibble::cuda {

// Writes a warp's sums for one strip into staged[token][output].
template <int kSums>
__device__ inline void StageSums(const float (&sums)[kSums], float* staged, int row_floats,
                                 int strip, int lane) {
  float* corner = staged + lane % 4 * 2 * row_floats + strip * kStripRows + lane / 4 * 2;
#pragma unroll
  for (int token = 0; token < kSums / 2; ++token) {
    const int first = token / 2 * 4 + token % 2;
    Run<2>{sums[first], sums[first + 2]}.Store(corner + (token / 2 * 8 + token % 2) * row_floats);
  }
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

// Rows are taken kBatch at a time, so that their loads overlap.
template <typename T, int kBatch>
class Epilogue {
 public:
  // Starts the first loads, which then overlap the barriers before Finish.
  __device__ Epilogue(const LinearParams& params, const EpilogueShare& share)
      : p_(params), share_(share), finisher_(params, share.first_col + share.octet * 8) {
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
        if (Exists(token))
          squares = finisher_.Finish(row, gather(token), finisher_.Prepare(row, operands_[i]));
        if (p_.out.kind != LinearOutput::Kind::kResidual) continue;
        squares = SumOverLanes(squares, share_.octets);
        if (share_.octet == 0 && Exists(token)) AddSquares(p_.out.residual.norm, row, squares);
      }
    }
  }

 private:
  __device__ int Token(int base, int i) const {
    return base + i * share_.step + share_.first_token;
  }
  __device__ bool Exists(int token) const {
    return token < share_.num_tokens && finisher_.exists();
  }

  __device__ void LoadBatch(int base) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (Exists(Token(base, i))) operands_[i] = finisher_.Load(share_.first_row + Token(base, i));
    }
  }

  const LinearParams& p_;
  EpilogueShare share_;
  Finisher<T, 8> finisher_;
  typename Finisher<T, 8>::Operands operands_[kBatch];
};

}  // namespace nibble::cuda
