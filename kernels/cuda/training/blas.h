// Products of plain matrices, by cuBLAS. The library is large and serving does without it, so it is
// opened when one of these is made.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/cuda/runtime.h"
#include "kernels/cuda/training/matrix.h"

namespace nibble::cuda {

struct Factor {
  Matrix matrix;
  bool transposed = false;
};

constexpr Factor Transposed(const Matrix& matrix) { return {matrix, true}; }

// left * right, which are rows x depth and depth x cols once transposed. Sums are fp32.
struct Product {
  Factor left;
  Factor right;
  int rows = 0;
  int cols = 0;
  int depth = 0;
};

class Blas {
 public:
  // Throws std::runtime_error, naming the library, if it cannot be opened.
  explicit Blas(cudaStream_t stream);
  ~Blas();

  void Multiply(const Product& product, const Matrix& out, bool adds = false) const;
  void Multiply(const Product& product, float* out) const;  // Its rows are dense.

  // Waits for the stream.
  float SumOfSquares(const float* values, size_t count) const;

 private:
  struct Library;
  std::unique_ptr<Library> library_;
};

}  // namespace nibble::cuda
