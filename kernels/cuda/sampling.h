// Sampling on the GPU, as kernels/sampling.h defines it. The same inputs give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/runtime.h"
#include "kernels/sampling.h"

namespace nibble::cuda {

constexpr int kMaxVocabSize = 1 << 20;

// All in device memory, but for `results`, which may be pinned host memory. Of these the preceding
// kernel may write only the logits.
struct SampleParams {
  const float* logits = nullptr;  // [row][row_stride], aligned to 16 bytes.
  int vocab_size = 0;
  int row_stride = 0;  // In elements; a multiple of 4.
  const SampleRow* rows = nullptr;
  const LogitAdjustment* adjustments = nullptr;
  int32_t* tokens = nullptr;  // [row]: the chosen token, or kNoToken.
  // [row]. `chosen` is always written (its logprob is 0 unless asked for); of `top`, only the
  // entries asked for, and none if a raw logit is NaN or +infinity.
  SampleResult* results = nullptr;
  // SampleWorkspaceBytes, zeroed once by its owner and then used with this vocab_size alone.
  void* workspace = nullptr;
  const uint32_t* masks = nullptr;
};

size_t SampleWorkspaceBytes(int max_rows, int vocab_size);

// `host_rows` is the host's copy of params.rows. It decides which kernels run: one if every row is
// greedy or forced, one more for temperature, and three more each for top_k and top_p.
void Sample(const Queue& queue, const SampleParams& params, std::span<const SampleRow> host_rows);

}  // namespace nibble::cuda
