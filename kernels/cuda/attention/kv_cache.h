// The layout of one layer's paged keys and values on the GPU.
#pragma once

#include <cstddef>

namespace nibble::cuda {

constexpr int kPageSize = 64;  // Tokens.

// A tile is the keys, or the values, of consecutive tokens of one head. It is laid out as
// [token / 8][panel of dims][token % 8][dim in panel], and within a line of a panel the 16-byte
// pieces are swizzled by the token. That is the layout which tensor cores want in shared memory, so
// any run of 8 n tokens arrives there by a plain linear copy. With fp8 elements, a line is a single
// piece.
constexpr int KvPanelDims(int head_dim) { return head_dim % 64 == 0 ? 64 : 32; }

// In elements. Runs of 8 dims that start at a multiple of 8 are contiguous.
constexpr int KvTileIndex(int head_dim, int token, int dim, bool fp8 = false) {
  const int width = fp8 ? 16 : KvPanelDims(head_dim);
  const int line = token & 7;
  const int swizzle = fp8 ? 0 : (width == 64 ? line : line >> 1) * 8;
  const int panel_start = dim & -width;
  return (token - line) * head_dim + panel_start * 8 + line * width +
         ((dim - panel_start) ^ swizzle);
}

enum class KvPart { kKeys, kValues };

// [page][KV head][keys, then values][a tile of kPageSize tokens].
struct KvCache {
  void* data = nullptr;  // Aligned to 128 bytes.
  int num_kv_heads = 0;
  int head_dim = 0;
  bool fp8 = false;  // Elements are as fp8.h says, rather than of the activations' type.

  constexpr int ElementBytes() const { return fp8 ? 1 : 2; }
  constexpr size_t PageBytes() const { return PageElements() * ElementBytes(); }
  constexpr size_t PageElements() const { return TileStart(1, 0, KvPart::kKeys); }

  constexpr size_t TileStart(int page, int kv_head, KvPart part) const {
    const size_t tile = (static_cast<size_t>(page) * num_kv_heads + kv_head) * 2;
    return (tile + static_cast<int>(part)) * (kPageSize * head_dim);
  }

  // In elements. `token` counts from the start of the page.
  constexpr size_t Index(int page, int kv_head, KvPart part, int token, int dim) const {
    return TileStart(page, kv_head, part) + KvTileIndex(head_dim, token, dim, fp8);
  }
};

}  // namespace nibble::cuda
