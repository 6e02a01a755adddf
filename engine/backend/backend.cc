#include "engine/backend/backend.h"

#include "engine/backend/cpu/cpu_backend.h"
#include "engine/base/error.h"

#ifdef NIBBLE_WITH_CUDA
#include "engine/backend/cuda/cuda_backend.h"
#endif

namespace nibble {

std::optional<std::string> WhyNoCuda() {
#ifdef NIBBLE_WITH_CUDA
  return WhyNoCudaDevice();
#else
  return "this build has no CUDA back end";
#endif
}

std::unique_ptr<Backend> MakeBackend(const Program& program, const BackendOptions& options) {
  if (options.device != Device::kCpu) {
    const std::optional<std::string> obstacle = WhyNoCuda();
    if (obstacle && options.device == Device::kCuda) {
      throw Error(ErrorKind::kUnavailable, "cannot use --device cuda: " + *obstacle);
    }
#ifdef NIBBLE_WITH_CUDA
    if (!obstacle) return MakeCudaBackend(program, options);
#endif
  }
  if (options.fp8_kv_cache) {
    throw Error(ErrorKind::kInvalidArgument,
                "--kv-cache-dtype fp8 needs a GPU, and the model would run on the CPU");
  }
  return MakeCpuBackend(program, options);
}

}  // namespace nibble
