// Attention (see kernels/attention.h) for training: over whole sequences in plain rows of floats,
// forward and backward. No result depends on the number of threads.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/memory.h"

namespace nibble::cpu {

struct RowRange {
  int size() const { return end - begin; }

  int begin = 0;
  int end = 0;
};

// The rows of a sequence's positions, in order. The last run is its own, and holds its queries. Any
// before it are a prefix that it shares with other sequences.
using SequenceRuns = std::vector<RowRange>;

// Each has one dense row a token, with its heads side by side.
struct AttentionArrays {
  float* queries = nullptr;
  float* keys = nullptr;
  float* values = nullptr;
  float* out = nullptr;
};

struct DenseAttentionParams {
  AttentionShape shape;  // Of any head size up to kMaxHeadDim.
  std::span<const SequenceRuns> sequences;
  AttentionArrays arrays;
  RowRange queries;  // The rows that this call covers.
};

// Owns the scratch space, in which the weights of a few panels of queries exist at a time.
class DenseAttention {
 public:
  DenseAttention(const Context& context, int max_heads, int max_length);

  static size_t SizeBytes(int max_heads, int max_length);

  // Writes arrays.out.
  void Forward(const DenseAttentionParams& params);
  // Reads gradients.out, and adds to the other three. It needs nothing of Forward.
  void Backward(const DenseAttentionParams& params, const AttentionArrays& gradients);

 private:
  // Up to kPanelRows queries of one sequence.
  struct QueryPanel {
    const SequenceRuns* sequence;
    RowRange rows;
    int position;     // Of the first.
    RowRange keys;    // The positions that they see between them.
    int keys_before;  // Of the batch's earlier panels.
  };
  class HeadRunner;

  template <typename Body>
  void ForEachBatch(const DenseAttentionParams& params, const Body& body);
  template <typename Body>
  void ForEachHead(const DenseAttentionParams& params, const Body& body);
  void AddKeyGradients(const DenseAttentionParams& params, const AttentionArrays& gradients);

  Context context_;
  int max_batch_keys_;
  std::vector<QueryPanel> batch_;
  // Both are [panel][head][key][query].
  MappedArray<float> weights_;
  MappedArray<float> score_gradients_;
};

}  // namespace nibble::cpu
