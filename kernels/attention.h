// What paged attention computes, on every device.
//
// A step's tokens are the concatenated chunks of several sequences. Their keys and values are
// already in the cache when attention runs. For the query at position i of head h:
//
//   keys seen = j <= i if causal, else all j < num_keys;  and j > i - window if window > 0
//   score[j]  = scale * dot(q, k[j]) + slope[h] * (j - i)
//   out       = sum over j of softmax(score)[j] * v[j]
//
// Head h reads KV head h / (num_heads / num_kv_heads). Key j lies in page table[j / page_size].
// Nothing that no query of the chunk sees may reach the result, be it NaN: pages wholly behind the
// window may be released (their entry is kNoPage), and the rest of the last page is stale.
#pragma once

#include <cstdint>

namespace nibble {

constexpr int32_t kNoPage = -1;

struct AttentionShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;  // 64, 96, 128 or 256.
  float scale = 1;
  int window = 0;  // Keys seen, the token's own included; 0 means no limit.
  bool causal = true;
};

// One sequence's part of a step. Its queries are the last num_rows of its num_keys positions.
struct AttentionChunk {
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t num_keys = 0;
  int32_t first_table_entry = 0;  // Where the sequence's page table starts in the array of tables.
};

}  // namespace nibble
