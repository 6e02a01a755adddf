// How the CPU keeps an adapter: as Adapter::values, but with each B transposed where it lies.
#pragma once

#include <span>
#include <vector>

#include "engine/model/adapter.h"
#include "kernels/cpu/low_rank.h"

namespace nibble::cpu {

class AdapterLayout {
 public:
  // An A or a B, in the shape that it has in Adapter::values.
  struct Tensor {
    size_t size() const { return static_cast<size_t>(rows) * cols; }

    size_t offset;
    int rows;
    int cols;
    bool transposed;
  };

  AdapterLayout() = default;
  // Throws unless the adapter fits the sites.
  AdapterLayout(std::span<const LoraSite> sites, const Adapter& adapter);

  std::span<const Tensor> tensors() const { return tensors_; }

  // `op` is an index into Program::ops. The rank is 0 if the adapter leaves it alone.
  int RankOf(int op) const { return op < std::ssize(parts_) ? parts_[op].pair.rank : 0; }
  LowRankFactors FactorsOf(int op, float* values) const;

  // Copy an array from the layout of Adapter::values, and to it.
  void Import(const float* from, float* to) const;
  void Export(const float* from, float* to) const;

 private:
  struct Part {
    LoraPair pair;
    LoraSite::Part rows;
    int site_rows;
    int cols;
  };

  void Copy(const float* from, float* to, bool imports) const;

  std::vector<Part> parts_;  // By operation.
  std::vector<Tensor> tensors_;
};

}  // namespace nibble::cpu
