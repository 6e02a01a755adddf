// A linear layer straight from packed weights, on tensor cores.
#pragma once

#include "kernels/cuda/linear/outputs.h"
#include "kernels/cuda/linear/packed_matrix.h"

namespace nibble::cuda {

// Where the portable kernel's blocks meet when they split the inputs. Zero it once; each launch
// leaves the counters at zero.
struct LinearWorkspace {
  static constexpr int kMaxBlocks = 512;
  static constexpr int kSumsPerBlock = 128 * 64;

  float* partial_sums = nullptr;  // [kMaxBlocks][kSumsPerBlock]
  int* counters = nullptr;        // [kMaxBlocks]
};

// sum[row] = weights * in[row], divided by the row's root mean square if square_sums is set, plus
// the bias if there is one. Except with a FloatOutput, weights.rows is a multiple of 8; the bias is
// padded to one.
struct LinearParams {
  PackedMatrix weights;
  Activations in;
  int num_rows = 0;
  const SquareSum* square_sums = nullptr;
  float epsilon = 0;
  const float* bias = nullptr;
  LinearOutput out;
  LinearWorkspace workspace;
  float gain_scale = 1;  // With square_sums: what the norm's gain was divided by.
  // If set, the Hopper kernels store 1 here once the previous kernel has ended, so that the next
  // one can read `in` while this one runs.
  int* input_ready = nullptr;
};

// How the work is divided among blocks of threads.
struct LinearTiling {
  int tokens = 0;  // Rows of the input in a block.
  int tiles = 0;   // Tiles of 64 outputs in a block.
  int splits = 1;  // Blocks that share those outputs, each taking a run of the inputs.
  int stages = 0;  // Blocks of weights that are in flight, for each tile.
  int ahead = 0;   // Further blocks that it asks L2 for while the previous kernel still runs.
};

LinearTiling ChooseLinearTiling(Arch arch, int num_sms, const PackedMatrix& weights, int num_rows);

void Linear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling);

inline void Linear(const Queue& queue, const LinearParams& params) {
  Linear(queue, params,
         ChooseLinearTiling(queue.arch, queue.num_sms, params.weights, params.num_rows));
}

}  // namespace nibble::cuda
