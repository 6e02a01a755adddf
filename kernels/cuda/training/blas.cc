#include "kernels/cuda/training/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace nibble::cuda {
namespace {

// What cuBLAS's manual advises for Hopper. Thin products split their depth through it.
constexpr size_t kBlasWorkspaceBytes = size_t{32} << 20;

// It stays open: its own teardown runs at exit.
void* OpenCublas() {
  const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  for (const char* folder : {"", "/usr/local/cuda/lib64/"}) {
    if (void* file = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL)) return file;
  }
  throw std::runtime_error("training on a GPU needs cuBLAS, and " + name +
                           " could not be opened; install it, or name its folder in "
                           "LD_LIBRARY_PATH");
}

void CheckBlas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS failed in ") + doing + " with status " +
                           std::to_string(status));
}

}  // namespace

struct Blas::Library {
  // The header overloads this one for C++, so its type cannot be taken from there.
  using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

  template <typename Function>
  Function* Find(const char* name) const {
    void* function = dlsym(file, name);
    if (function == nullptr) throw std::runtime_error(std::string("cuBLAS has no ") + name);
    return reinterpret_cast<Function*>(function);
  }

  // cuBLAS stores by columns, and so sees the transposes: out' = right' * left'.
  void Multiply(const Product& product, void* out, cudaDataType type, int stride, bool adds) const {
    const auto operation = [](const Factor& f) { return f.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const Matrix& left = product.left.matrix;
    const Matrix& right = product.right.matrix;
    const float one = 1;
    const float kept = adds ? 1 : 0;
    CheckBlas(
        gemm(handle, operation(product.right), operation(product.left), product.cols, product.rows,
             product.depth, &one, right.data, CUDA_R_16BF, right.row_stride, left.data, CUDA_R_16BF,
             left.row_stride, &kept, out, type, stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "a product");
  }

  void* file = OpenCublas();
  Gemm* gemm = Find<Gemm>("cublasGemmEx");
  decltype(&cublasSdot_v2) dot = Find<decltype(cublasSdot_v2)>("cublasSdot_v2");
  decltype(&cublasDestroy_v2) destroy = Find<decltype(cublasDestroy_v2)>("cublasDestroy_v2");
  DeviceArray<uint8_t> workspace = MakeDeviceArray<uint8_t>(kBlasWorkspaceBytes);
  cublasHandle_t handle = nullptr;
};

Blas::Blas(cudaStream_t stream) : library_(std::make_unique<Library>()) {
  Library& blas = *library_;
  CheckBlas(blas.Find<decltype(cublasCreate_v2)>("cublasCreate_v2")(&blas.handle), "starting");
  CheckBlas(blas.Find<decltype(cublasSetStream_v2)>("cublasSetStream_v2")(blas.handle, stream),
            "taking a stream");
  CheckBlas(blas.Find<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2")(
                blas.handle, blas.workspace.get(), kBlasWorkspaceBytes),
            "taking a workspace");
}

Blas::~Blas() { library_->destroy(library_->handle); }

void Blas::Multiply(const Product& product, const Matrix& out, bool adds) const {
  library_->Multiply(product, out.data, CUDA_R_16BF, out.row_stride, adds);
}

void Blas::Multiply(const Product& product, float* out) const {
  library_->Multiply(product, out, CUDA_R_32F, product.cols, /*adds=*/false);
}

float Blas::SumOfSquares(const float* values, size_t count) const {
  constexpr size_t kMaxPart = size_t{1} << 30;  // cuBLAS counts in an int.
  float total = 0;
  for (size_t first = 0; first < count; first += kMaxPart) {
    const float* part = values + first;
    const int size = static_cast<int>(std::min(kMaxPart, count - first));
    float sum = 0;
    CheckBlas(library_->dot(library_->handle, size, part, 1, part, 1, &sum), "a sum of squares");
    total += sum;
  }
  return total;
}

}  // namespace nibble::cuda
