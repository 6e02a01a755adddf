// How the CPU kernels lay out weights, activations and the KV cache. In each of them a vector's
// lanes own 16 separate results, so no sum crosses lanes and its order never depends on the batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/weights.h"

namespace nibble::cpu {

constexpr int kCacheLine = 64;
// 16 rows of 4 bytes fill a cache line, and a whole number of vectors on every instruction set.
constexpr int kPanelRows = 16;
constexpr int kBlockCols = 32;

// A matrix as panels of kPanelRows rows, the last padded with zeros. A panel is one stream:
//
//   plain       [col][row] weights
//   quantized   for each group: [row] scales, [row] zeros if it has them, then its levels as
//     8 bits    [col / 4][row][col % 4] bytes, signed: level - 128
//     4 bits    [col / 8][row][col % 4] bytes: the low nibble if col % 8 < 4, else the high
struct PackedMatrix {
  uint8_t* data = nullptr;
  size_t panel_bytes = 0;
  int rows = 0;
  int cols = 0;
  WeightFormat format;
};

// kBlockCols activations of one token, each being scale * level.
struct ActivationBlock {
  int8_t levels[kBlockCols];  // From -127 to 127.
  float scale;
  float sum;  // Of the rounded activations: what a zero point is multiplied by.
};

// Rows of activations, dense. Plain weights read `values`, and quantized weights `blocks`.
struct Activations {
  const float* values = nullptr;
  const ActivationBlock* blocks = nullptr;
  int num_tokens = 0;
};

// One KV head's part of a page is fp16: keys as [head_dim][kPageSize], then values as
// [kPageSize][head_dim].
constexpr int kPageSize = 16;
constexpr int kMaxHeadDim = 256;

// Attention cuts a sequence at the multiples of this, takes a softmax over each segment alone and
// merges the segments in order, whether one thread has them all or each has its own.
constexpr int kSegmentKeys = 256;
constexpr int kSegmentPages = kSegmentKeys / kPageSize;

// Attention of one query over some keys: the result is values / sum. A `sum` of 0 means no keys.
struct alignas(kCacheLine) PartialAttention {
  float largest;  // Of the scores, in units of log 2. Weights are relative to it.
  float sum;
  alignas(kCacheLine) float values[kMaxHeadDim];
};

// One head of one token.
struct AttentionQuery {
  const float* values;
  float slope;
  int position;
  int keys_begin;
  int keys_end;
};

// The keys [begin, end) of one KV head, all within one segment.
struct KeySegment {
  const uint16_t* pages[kSegmentPages];  // From the page that holds `begin` on.
  int begin;
  int end;
  int head_dim;
  float scale;
};

}  // namespace nibble::cpu
