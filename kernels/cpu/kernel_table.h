// The single-threaded kernels of one instruction set, chosen at run time. No pointer needs to be
// aligned, and an element's result does not depend on how many others a call covers.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/activation.h"
#include "kernels/cpu/layout.h"
#include "kernels/dequantize.h"
#include "kernels/training.h"

namespace nibble::cpu {

// Turns a logit into 2^((logit - largest) * scale), or into 0 when either minimum is missed.
struct LogitWeighting {
  float largest;
  float scale;
  float min_logit;
  float min_weight;
};

// A matrix of floats within a larger array.
template <typename Float>
struct Strided {
  Float* data;
  size_t row_stride;
};

// out[rows][cols] = left[rows][depth] * right[depth][cols]. Each sum takes its terms in order.
struct MatrixProduct {
  int rows;
  int cols;
  int depth;
  Strided<const float> left;
  Strided<const float> right;
  Strided<float> out;
  bool adds = false;            // The sums start from `out`.
  bool left_is_turned = false;  // `left` is stored as [depth][rows].
};

// out[i][j] = scale * dot(left[i], right[j]), with `out` dense.
struct RowProducts {
  int left_rows;
  int right_rows;
  int cols;
  Strided<const float> left;
  Strided<const float> right;
  float scale;
  float* out;
};

// The keys [begins[i], ends[i]) that each of a panel of queries sees.
struct KeysSeen {
  int32_t begins[kPanelRows];
  int32_t ends[kPanelRows];
};

struct KernelTable {
  const char* name;

  void (*dequantize_row)(const DequantizeInt4Params& params, int64_t row);
  // A value that is not finite makes every product with its block NaN.
  void (*quantize)(const float* in, int num_blocks, ActivationBlock* out);
  // `out` is [in.num_tokens][kPanelRows].
  void (*multiply_panel)(const PackedMatrix& matrix, int panel, const Activations& in, float* out);
  // Writes, or adds, the first `count` of each token's kPanelRows results to its row of `out`.
  void (*store_panel)(const float* results, int num_tokens, int count, bool adds, size_t stride,
                      float* out);

  void (*multiply)(const MatrixProduct& product);
  void (*multiply_rows)(const RowProducts& products);

  // The block at `col` of `count` panels. What lies outside the matrix is 0.
  void (*expand)(const PackedMatrix& matrix, int first_panel, int count, int col,
                 ExpandedBlock* out);

  // These may work in place.
  void (*rms_norm)(const float* in, const float* gain, float epsilon, int count, float* out);
  void (*gated_activation)(Activation activation, const float* gate, const float* up, int count,
                           float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  void (*scale)(const float* in, float factor, int count, float* out);
  // `turns` holds head_dim / 2 cosines, then as many sines.
  void (*rotate)(const float* turns, int head_dim, float* head);

  // These clear the gradient of the output and then add to those of the inputs, so one array may
  // serve for both.
  void (*rms_norm_backward)(const float* in, const float* gain, float epsilon, int count,
                            float* out_gradient, float* in_gradient);
  void (*gated_activation_backward)(Activation activation, const float* gate, const float* up,
                                    int count, float* out_gradient, float* gate_gradient,
                                    float* up_gradient);

  // These work in place on [num_keys][kPanelRows], a query to a column. The first turns products
  // into weights, and the second the gradients of those weights into those of the products.
  void (*softmax_columns)(const KeysSeen& seen, float scale, int num_keys, float* products);
  void (*softmax_columns_backward)(const float* weights, float scale, int num_keys,
                                   float* gradients);

  // Saturates at the largest finite fp16. `count` is a multiple of 16.
  void (*to_f16)(const float* in, int count, uint16_t* out);
  // Each head in turn has `num_queries`, whose ranges of keys ascend and together cover the
  // segment. One result a query, of which there are at most kQueriesPerBatch in all.
  void (*attend)(const KeySegment& keys, const AttentionQuery* queries, int num_queries,
                 PartialAttention* out);
  void (*merge)(const PartialAttention& next, int head_dim, PartialAttention& total);

  // NaN if any value is.
  float (*largest)(const float* values, int count);
  // The first index in [begin, end) whose value is at least `threshold`, else `end`.
  int (*find_at_least)(const float* values, int begin, int end, float threshold);
  // Returns the weights' sum.
  float (*weigh)(const LogitWeighting& weighting, const float* logits, int count, float* weights);

  // Steps `count` elements of a tensor, from `first` on, which is a multiple of kQpolaLargeGroup.
  // So is `count`, unless the tensor ends there.
  void (*qpola)(const OptimizerStep& step, ParameterType type, int64_t first, int count,
                const void* gradients, void* values);
  void (*adamw)(const AdamWFactors& factors, int count, const float* gradients, float* values,
                float* first_moments, float* second_moments);
};

// The tables that this CPU can run, the fastest first. The last runs on any CPU.
std::vector<const KernelTable*> SupportedKernels();

}  // namespace nibble::cpu
