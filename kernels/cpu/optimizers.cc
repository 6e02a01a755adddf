#include "kernels/cpu/optimizers.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

constexpr int64_t kParametersPerTask = 16 * kQpolaLargeGroup;

// Covers [0, count) with calls body(first, size).
template <typename Body>
void ForParameterTasks(ThreadPool& pool, int64_t count, const Body& body) {
  pool.ForRanges(DivideUp(count, kParametersPerTask), 1, [&](int begin, int end) {
    for (int task = begin; task < end; ++task) {
      const int64_t first = task * kParametersPerTask;
      body(first, static_cast<int>(std::min(kParametersPerTask, count - first)));
    }
  });
}

}  // namespace

void Qpola(const Context& context, const OptimizerStep& step, ParameterType type, int64_t count,
           const void* gradients, void* values) {
  ForParameterTasks(context.pool, count, [&](int64_t first, int size) {
    context.kernels.qpola(step, type, first, size, gradients, values);
  });
}

void AdamW(const Context& context, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values, float* first_moments, float* second_moments) {
  const AdamWFactors factors = FactorsOf(step);
  ForParameterTasks(context.pool, count, [&](int64_t first, int size) {
    context.kernels.adamw(factors, size, gradients + first, values + first, first_moments + first,
                          second_moments + first);
  });
}

}  // namespace nibble::cpu
