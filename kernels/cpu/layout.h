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
// One row's levels in a run of columns make a 32-bit word, which is what a lane multiplies at once.
constexpr int kRunCols = 4;
constexpr int kBlockRuns = kBlockCols / kRunCols;

// A matrix as panels of kPanelRows rows, the last padded with zeros. A panel is one stream. Plain
// weights are [col][row]. Quantized ones come a block of columns at a time:
//
//   if a two-level super-group starts   [row] scales, [row] offsets, PairedSteps
//   for each group that starts          [row] scales, [row] offsets, [row] zeros
//   the levels                          `bits` lines of [row][col % 4] bytes: see kLevelPieces
//
// Offsets and zeros are there only if the format has them. Zeros are bytes, and the rest have the
// format's type. A two-level group's scales are steps of a byte; but if it has offsets, all its
// steps are in the PairedSteps, which is there for no other format.
struct PackedMatrix {
  uint8_t* data = nullptr;
  size_t panel_stride = 0;  // In bytes. Another matrix may lie between the panels.
  int rows = 0;
  int cols = 0;
  WeightFormat format;
};

// `width` bits of a level, from bit `shift` of its byte in one of the block's lines.
struct LevelPiece {
  int line;
  int shift;
  int width;
};

// For each run of a block, the pieces of its levels, the lowest first. As many runs as can be are
// whole, and cost one mask to unpack; the others are cut to fit the bits that are left.
using BlockPieces = LevelPiece[kBlockRuns][3];
// clang-format off
template <int kBits>
inline constexpr BlockPieces kLevelPieces = {
    {{0, 0, 8}}, {{1, 0, 8}}, {{2, 0, 8}}, {{3, 0, 8}},
    {{4, 0, 8}}, {{5, 0, 8}}, {{6, 0, 8}}, {{7, 0, 8}}};
template <>
inline constexpr BlockPieces kLevelPieces<6> = {
    {{0, 0, 6}}, {{1, 0, 6}}, {{2, 0, 6}}, {{0, 6, 2}, {1, 6, 2}, {2, 6, 2}},
    {{3, 0, 6}}, {{4, 0, 6}}, {{5, 0, 6}}, {{3, 6, 2}, {4, 6, 2}, {5, 6, 2}}};
template <>
inline constexpr BlockPieces kLevelPieces<5> = {
    {{0, 0, 5}}, {{1, 0, 5}}, {{0, 5, 3}, {1, 5, 2}},
    {{2, 0, 5}}, {{3, 0, 5}}, {{2, 5, 3}, {3, 5, 2}},
    {{4, 0, 5}}, {{4, 5, 3}, {1, 7, 1}, {3, 7, 1}}};
template <>
inline constexpr BlockPieces kLevelPieces<4> = {
    {{0, 0, 4}}, {{0, 4, 4}}, {{1, 0, 4}}, {{1, 4, 4}},
    {{2, 0, 4}}, {{2, 4, 4}}, {{3, 0, 4}}, {{3, 4, 4}}};
// clang-format on

constexpr int kSuperGroupBlocks = kSuperGroupCols / kBlockCols;

// A super-group's 6-bit steps: for each block, those of its scales and those of its offsets. Their
// four lines are stored in three, cut as the first four runs of kLevelPieces<6> are.
using PairedSteps = uint8_t[kSuperGroupBlocks][2][kPanelRows];
constexpr int kStepBits = 6;
constexpr int kStepRuns = sizeof(PairedSteps) / kCacheLine;
constexpr int kPairedStepsBytes = sizeof(PairedSteps) * kStepBits / 8;

// The functions here are static, so that no two instruction sets share a compiled copy.
static constexpr bool HasPairedSteps(const WeightFormat& format) {
  return format.two_level && format.has_offsets;
}

// Of one scale, offset or plain weight for each row of a panel.
static constexpr int FactorBytes(DType type) { return kPanelRows * (type == DType::kF32 ? 4 : 2); }

// What a panel's stream holds where a super-group starts, and where a group does.
static constexpr int SuperGroupBytes(const WeightFormat& format) {
  if (HasPairedSteps(format)) return 2 * FactorBytes(format.type) + kPairedStepsBytes;
  return format.two_level ? FactorBytes(format.type) : 0;
}

static constexpr int GroupBytes(const WeightFormat& format) {
  if (format.has_offsets) return format.two_level ? 0 : 2 * FactorBytes(format.type);
  return (format.two_level ? kPanelRows : FactorBytes(format.type)) +
         (format.has_zeros ? kPanelRows : 0);
}

// Products count every level as if it were shifted to the top of a byte, so that the middle level
// is this at any width.
constexpr int kMiddleLevel = 128;

// kBlockCols activations of one token, each being scale * level.
struct ActivationBlock {
  int8_t levels[kBlockCols];  // From -127 to 127.
  float scale;
  // -kMiddleLevel times the sum of the rounded activations: of all, and of each half. Adding it to
  // a product takes the middle level off every weight.
  float centering;
  float half_centerings[2];
  // The same in integers, for 16-bit sums that take in the first or the second pair of each run:
  // -16 times the sum of those levels in the block, then -32 times that in each half.
  int16_t pair_centerings[3][2];
};

// Rows of activations, dense. Plain weights read `values`, and quantized weights `blocks`.
struct Activations {
  const float* values = nullptr;
  const ActivationBlock* blocks = nullptr;
  int num_tokens = 0;
};

// One block of columns of a panel, as floats.
using ExpandedBlock = float[kBlockCols][kPanelRows];

// One layer's part of a page is two halves in fp16: keys as [kv_head][head_dim][kPageSize], then
// values as [kv_head][kPageSize][head_dim]. So neighbouring heads make one long run of memory.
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

// The most queries that share one pass over a segment: a multiple of every register tile. Each
// takes about 2 KiB of its thread's stack.
constexpr int kQueriesPerBatch = 192;
// A segment is read by halves of pages: all its keys, then all its values. Their fetching runs
// ahead of their use by this many times one head's part of a half.
constexpr int kHalvesAhead = 4;

// The keys [begin, end) of consecutive KV heads, all within one segment. Pointers are to the first
// head's part of a half.
struct KeySegment {
  const uint16_t* pages[kSegmentPages];    // The keys, from the page that holds `begin` on.
  const uint16_t* upcoming[kHalvesAhead];  // The halves that will probably be read after these.
  size_t half_elements;                    // From a page's keys to its values.
  int num_heads;
  int begin;
  int end;
  int head_dim;
  float scale;
};

}  // namespace nibble::cpu
