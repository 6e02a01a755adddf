// Both optimizers are streams: each element is read and written once. In QPOLA a warp holds a large
// group, and neighbouring lanes a small one, so every mean is a few shuffles.
#include <cuda_fp8.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/training/optimizers.h"

namespace nibble::cuda {
namespace {

constexpr int kOptimizerThreads = 256;
// A warp loads this many large groups before it steps any, or too few bytes would be in flight.
constexpr int kGroupsPerWarp = 2;
constexpr int kQpolaWarpElements = kGroupsPerWarp * kQpolaLargeGroup;
constexpr int kQpolaBlockElements = kOptimizerThreads / kWarpSize * kQpolaWarpElements;

// Their conversions from float round as QPOLA does.
template <ParameterType kType>
using ElementOf =
    std::tuple_element_t<static_cast<int>(kType), std::tuple<float, half, nv_bfloat16, int8_t,
                                                             __nv_fp8_e4m3, __nv_fp8_e5m2>>;

__device__ float FiniteOr(float x, float otherwise) { return isfinite(x) ? x : otherwise; }

// Sums over the lanes whose numbers differ in the bits from kFirstBit up to kEndBit.
template <int kFirstBit, int kEndBit>
__device__ float SumOverLanes(float value) {
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, bit);
  }
  return value;
}

// One lane's part of a large group: runs of neighbouring elements, each of which is one access.
template <ParameterType kType>
class QpolaLane {
 public:
  using Element = ElementOf<kType>;
  static constexpr int kRun = sizeof(Element) == 4 ? 4 : 8;
  static constexpr int kRuns = kQpolaLargeGroup / kWarpSize / kRun;
  using Bits = std::conditional_t<sizeof(Element) == 1, uint2, uint4>;

  // The group has `count` elements. If `is_plain`, it is whole and aligned.
  __device__ void Load(const Element* gradients, const Element* values, int count, bool is_plain) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int start = Start(run);
      if (is_plain) {
        gradients_[run] = *reinterpret_cast<const Bits*>(gradients + start);
        values_[run] = *reinterpret_cast<const Bits*>(values + start);
      } else {
        gradients_[run] = Gather(gradients + start, count - start);
        values_[run] = Gather(values + start, count - start);
      }
    }
  }

  __device__ void Store(Element* values, int count, bool is_plain) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (is_plain) {
        *reinterpret_cast<Bits*>(values + Start(run)) = values_[run];
      } else {
        Scatter(values_[run], values + Start(run), count - Start(run));
      }
    }
  }

  // The group starts at element `first` of its tensor.
  __device__ void Step(const OptimizerStep& step, uint32_t first, int count) {
    float gradients[kRuns][kRun];
    float small_signs[kRuns];
    float large_signs = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Decode(gradients_[run], gradients[run]);
      small_signs[run] = SmallSum(gradients[run], [](float g) { return SignOf(g); });
      large_signs += small_signs[run];
    }
    const float large_mean = __fdividef(SumOverLanes<kSmallLanes, kWarpSize>(large_signs), count);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float size = min(kQpolaSmallGroup, count - (Start(run) & -kQpolaSmallGroup));
      const float magnitudes = SmallSum(gradients[run], [](float g) { return fabsf(g); });
      StepRun(step, first + Start(run), gradients[run],
              (__fdividef(small_signs[run], size) + large_mean) / 2,
              __fdividef(magnitudes, size) + step.epsilon, values_[run]);
    }
  }

 private:
  static constexpr int kSmallLanes = kQpolaSmallGroup / kRun;
  static constexpr float kSaturation = FormatOf(kType).saturation;
  static constexpr float kLargest = FormatOf(kType).largest;
  static constexpr float kDither = FormatOf(kType).dither;

  __device__ static int Start(int run) {
    return (run * kWarpSize + threadIdx.x % kWarpSize) * kRun;
  }

  __device__ static float SignOf(float g) { return copysignf(g != 0 ? 1.F : 0.F, g); }

  // What lies past `count` is read as zero, and not written.
  __device__ static Bits Gather(const Element* from, int count) {
    Bits bits = {};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) reinterpret_cast<Element*>(&bits)[i] = from[i];
    }
    return bits;
  }

  __device__ static void Scatter(Bits bits, Element* to, int count) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) to[i] = reinterpret_cast<const Element*>(&bits)[i];
    }
  }

  __device__ static void Decode(Bits bits, float (&values)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = FiniteOr(static_cast<float>(reinterpret_cast<const Element*>(&bits)[i]), 0);
    }
  }

  template <typename Measure>
  __device__ static float SmallSum(const float (&gradients)[kRun], Measure measure) {
    float sum = measure(gradients[0]);
#pragma unroll
    for (int i = 1; i < kRun; ++i) sum += measure(gradients[i]);
    return SumOverLanes<1, kSmallLanes>(sum);
  }

  __device__ static void StepRun(const OptimizerStep& step, uint32_t first,
                                 const float (&gradients)[kRun], float agreement, float typical,
                                 Bits& bits) {
    // One reciprocal serves the run. Scaling both sides keeps it a normal number.
    const float lift = typical < 1 ? 0x1p30F : 0x1p-4F;
    const float inverse = __fdividef(1, typical * lift);
    float values[kRun];
    Decode(bits, values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float conflict = 1 - SignOf(gradients[i]) * agreement;
      const float share = tanhf(gradients[i] * (lift / kSaturation) * inverse);
      const float move = share * kSaturation * step.learning_rate;
      float x = FiniteOr(fmaf(kQpolaDamping * conflict - 1, move, values[i]), values[i]);
      if (kType != ParameterType::kF32) x = fmaxf(-kLargest, fminf(x, kLargest));
      if (kDither > 0) {
        const uint32_t hash = ((first + i) * kQpolaMultiplier + kQpolaIncrement) & 0xFFFFFF;
        x += kDither * (1 + kQpolaDitherGain * conflict) * (hash * 0x1p-24F - 0.5F);
      }
      reinterpret_cast<Element*>(&bits)[i] = static_cast<Element>(x);
    }
  }

  Bits gradients_[kRuns];
  Bits values_[kRuns];
};

// Tensor blockIdx.y of a table. Without `starts` there is one, of max_count elements.
template <ParameterType kType>
__global__ void __launch_bounds__(kOptimizerThreads)
    QpolaKernel(OptimizerStep step, TensorTable tensors, const void* all_gradients,
                void* all_values) {
  using Part = QpolaLane<kType>;
  AwaitPredecessor();
  AdmitSuccessor();
  const int64_t start = tensors.starts ? tensors.starts[blockIdx.y] : 0;
  const int64_t end = tensors.starts ? tensors.starts[blockIdx.y + 1] : tensors.max_count;
  const int64_t first =
      int64_t{blockIdx.x} * kQpolaBlockElements + threadIdx.x / kWarpSize * kQpolaWarpElements;
  if (start + first >= end) return;
  const int count = std::min(end - start - first, int64_t{kQpolaWarpElements});
  const auto* gradients = static_cast<const ElementOf<kType>*>(all_gradients) + start + first;
  auto* values = static_cast<ElementOf<kType>*>(all_values) + start + first;
  const auto addresses = reinterpret_cast<size_t>(gradients) | reinterpret_cast<size_t>(values);
  const bool is_plain = count == kQpolaWarpElements && addresses % sizeof(typename Part::Bits) == 0;

  Part parts[kGroupsPerWarp];
  const auto for_each_group = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kGroupsPerWarp; ++i) {
      const int at = i * kQpolaLargeGroup;
      visit(parts[i], at, min(count - at, kQpolaLargeGroup));
    }
  };
  for_each_group([&](Part& part, int at, int size) {
    part.Load(gradients + at, values + at, size, is_plain);
  });
  for_each_group([&](Part& part, int at, int size) {
    part.Step(step, first + at, size);
    part.Store(values + at, size, is_plain);
  });
}

void LaunchQpola(const Queue& queue, const OptimizerStep& step, ParameterType type,
                 const TensorTable& tensors, const void* gradients, void* values) {
  if (tensors.num_tensors == 0 || tensors.max_count == 0) return;
  using P = ParameterType;
  const decltype(&QpolaKernel<P::kF32>) by_type[] = {QpolaKernel<P::kF32>,  QpolaKernel<P::kF16>,
                                                     QpolaKernel<P::kBF16>, QpolaKernel<P::kInt8>,
                                                     QpolaKernel<P::kE4M3>, QpolaKernel<P::kE5M2>};
  const dim3 blocks((tensors.max_count - 1) / kQpolaBlockElements + 1, tensors.num_tensors);
  Launch(queue, by_type[static_cast<int>(type)], {blocks, kOptimizerThreads}, step, tensors,
         gradients, values);
}

constexpr int kAdamWPerThread = 2;
constexpr int kAdamWBlockElements = kOptimizerThreads * kAdamWPerThread;

__global__ void __launch_bounds__(kOptimizerThreads)
    AdamWKernel(AdamWFactors f, int64_t count, const float* gradients, float* values,
                float* first_moments, float* second_moments) {
  AwaitPredecessor();
  AdmitSuccessor();
  const auto for_each_element = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kAdamWPerThread; ++slot) {
      const int64_t i =
          int64_t{blockIdx.x} * kAdamWBlockElements + slot * kOptimizerThreads + threadIdx.x;
      if (i < count) visit(slot, i);
    }
  };
  struct {
    float g, p, m, v;
  } loaded[kAdamWPerThread];
  for_each_element([&](int slot, int64_t i) {
    loaded[slot] = {gradients[i], values[i], first_moments[i], second_moments[i]};
  });
  for_each_element([&](int slot, int64_t i) {
    const float g = loaded[slot].g * f.gradient_scale;
    const float m = f.beta1 * loaded[slot].m + (1 - f.beta1) * g;
    const float v = f.beta2 * loaded[slot].v + (1 - f.beta2) * g * g;
    values[i] = f.decay * loaded[slot].p - f.rate * m / (sqrtf(v) * f.root_correction + f.epsilon);
    first_moments[i] = m;
    second_moments[i] = v;
  });
}

}  // namespace

void Qpola(const Queue& queue, const OptimizerStep& step, ParameterType type, int64_t count,
           const void* gradients, void* values) {
  LaunchQpola(queue, step, type, {.num_tensors = 1, .max_count = count}, gradients, values);
}

void Qpola(const Queue& queue, const OptimizerStep& step, const TensorTable& tensors,
           const float* gradients, float* values) {
  LaunchQpola(queue, step, ParameterType::kF32, tensors, gradients, values);
}

void AdamW(const Queue& queue, const OptimizerStep& step, int64_t count, const float* gradients,
           float* values, float* first_moments, float* second_moments) {
  if (count == 0) return;
  Launch(queue, AdamWKernel, {dim3((count - 1) / kAdamWBlockElements + 1), kOptimizerThreads},
         FactorsOf(step), count, gradients, values, first_moments, second_moments);
}

}  // namespace nibble::cuda
