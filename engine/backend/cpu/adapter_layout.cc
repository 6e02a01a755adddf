#include "engine/backend/cpu/adapter_layout.h"

#include <algorithm>

#include "engine/base/error.h"
#include "kernels/cpu/transpose.h"

namespace nibble::cpu {

AdapterLayout::AdapterLayout(std::span<const LoraSite> sites, const Adapter& adapter) {
  bool fits = adapter.pairs.size() == sites.size();
  for (size_t i = 0; fits && i < sites.size(); ++i) {
    const LoraSite& site = sites[i];
    const LoraPair& pair = adapter.pairs[i];
    if (pair.rank <= 0) continue;
    tensors_.push_back({pair.a, pair.rank, site.cols, /*transposed=*/false});
    tensors_.push_back({pair.b, site.rows, pair.rank, /*transposed=*/true});
    parts_.resize(site.parts.back().op + 1);
    for (const LoraSite::Part& part : site.parts) {
      parts_[part.op] = {pair, part, site.rows, site.cols};
    }
  }
  size_t size = 0;
  for (const Tensor& tensor : tensors_) {
    fits = fits && tensor.offset + tensor.size() <= adapter.values.size();
    size += tensor.size();
  }
  if (!fits || size != adapter.values.size()) {
    throw Error(ErrorKind::kInternal, "the adapter was laid out for another model");
  }
}

LowRankFactors AdapterLayout::FactorsOf(int op, float* values) const {
  if (RankOf(op) == 0) return {};
  const Part& part = parts_[op];
  return {.rank = part.pair.rank,
          .rows = part.rows.rows,
          .cols = part.cols,
          .scale = part.pair.scale,
          .down = values + part.pair.a,
          .up = values + part.pair.b + part.rows.first_row,
          .up_stride = static_cast<size_t>(part.site_rows)};
}

void AdapterLayout::Import(const float* from, float* to) const { Copy(from, to, /*imports=*/true); }

void AdapterLayout::Export(const float* from, float* to) const {
  Copy(from, to, /*imports=*/false);
}

void AdapterLayout::Copy(const float* from, float* to, bool imports) const {
  for (const Tensor& tensor : tensors_) {
    if (tensor.transposed) {
      const int rows = imports ? tensor.rows : tensor.cols;
      const int cols = imports ? tensor.cols : tensor.rows;
      Transpose(from + tensor.offset, cols, rows, cols, to + tensor.offset, rows);
    } else {
      std::copy_n(from + tensor.offset, tensor.size(), to + tensor.offset);
    }
  }
}

}  // namespace nibble::cpu
