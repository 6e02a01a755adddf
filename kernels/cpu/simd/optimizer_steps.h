// The optimizers of kernels/training.h.
#pragma once

#include "kernels/cpu/simd/vector.h"
#include "kernels/training.h"

namespace nibble::cpu {
namespace {

inline F32 MagnitudeOf(F32 x) {
  return reinterpret_cast<F32>(reinterpret_cast<U32>(x) & 0x7FFFFFFF);
}

inline U32 SignBitOf(F32 x) { return reinterpret_cast<U32>(x) & 0x80000000; }

inline F32 FiniteOr(F32 x, F32 otherwise) { return MagnitudeOf(x) < kInfinity ? x : otherwise; }

// Within 4e-7 of itself. The quotient would lose that near 0, where the Taylor series takes over.
NIBBLE_INLINE F32 HyperbolicTangent(F32 x) {
  const F32 square = x * x;
  F32 series = Splat(-1382.F / 155925);
  series = MulAdd(series, square, Splat(62.F / 2835));
  series = MulAdd(series, square, Splat(-17.F / 315));
  series = MulAdd(series, square, Splat(2.F / 15));
  series = MulAdd(series, square, Splat(-1.F / 3));
  const F32 decay = Exp2(MagnitudeOf(x) * (-2 * kLog2E));
  const U32 far = reinterpret_cast<U32>((1 - decay) / (1 + decay)) | SignBitOf(x);
  return square < 0.16F ? MulAdd(series * square, x, x) : reinterpret_cast<F32>(far);
}

// Negating and halving the exponent gives the inverse root within 9%, and each of Newton's steps
// squares the error.
NIBBLE_INLINE F32 SquareRoot(F32 x) {
  F32 inverse = reinterpret_cast<F32>((381U << 22) - (reinterpret_cast<U32>(x) >> 1));
  NIBBLE_FOR(step, 3) inverse *= MulAdd(x * inverse, inverse * -0.5F, Splat(1.5F));
  return x * inverse;
}

// How a vector of parameters is read, with 0 for what is not finite, and stored.
template <ParameterType kType>
struct ParameterCodec {
  static constexpr QpolaFormat kFormat = FormatOf(kType);
  // The rest describes the 8-bit floats.
  static constexpr bool kIsE4M3 = kType == ParameterType::kE4M3;
  static constexpr int kShift = kIsE4M3 ? 20 : 21;  // From their mantissa to a float's.
  static constexpr uint32_t kRebias = (kIsE4M3 ? 127 - 7 : 127 - 15) << 23;
  static constexpr uint32_t kLeastNormal = kRebias + (1 << 23);

  static F32 Read(const uint8_t* from) {
    if constexpr (kType == ParameterType::kF32) return FiniteOr(Load(from), F32{});
    if constexpr (kType == ParameterType::kF16) return FiniteOr(LoadF16(from), F32{});
    if constexpr (kType == ParameterType::kBF16) return FiniteOr(LoadBF16(from), F32{});
    if constexpr (kType == ParameterType::kInt8) return ToFloat(LoadI8(from));
    return ReadFp8(reinterpret_cast<U32>(LoadU8(from)));
  }

  static void Write(F32 x, uint8_t* to) {
    if constexpr (kType == ParameterType::kF32) {
      std::memcpy(to, &x, sizeof(x));
    } else if constexpr (kType == ParameterType::kF16) {
      StoreF16(x, reinterpret_cast<uint16_t*>(to));
    } else if constexpr (kType == ParameterType::kBF16) {
      using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
      const U32 bits = reinterpret_cast<U32>(x);
      const U32 rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
      const Halves halves = __builtin_convertvector(rounded, Halves);
      std::memcpy(to, &halves, sizeof(halves));
    } else if constexpr (kType == ParameterType::kInt8) {
      StoreLowBytes(__builtin_convertvector(x, I32), reinterpret_cast<int8_t*>(to));
    } else {
      StoreLowBytes(reinterpret_cast<I32>(Fp8Codes(x)), reinterpret_cast<int8_t*>(to));
    }
  }

 private:
  // A subnormal code, read as if it were normal, is half its value plus half the least normal.
  static F32 ReadFp8(U32 codes) {
    const F32 least_normal = reinterpret_cast<F32>(U32{} + kLeastNormal);
    const F32 normal = reinterpret_cast<F32>(((codes & 0x7F) << kShift) + kRebias);
    const F32 magnitude = Min(normal, normal + normal - least_normal);
    const U32 bits = reinterpret_cast<U32>(magnitude) | (codes & 0x80) << 24;
    return magnitude <= Splat(kFormat.largest) ? reinterpret_cast<F32>(bits) : F32{};
  }

  // Adding a power of two whose last place is the code's rounds to the code's significand.
  static U32 Fp8Codes(F32 x) {
    const F32 magnitude = Min(MagnitudeOf(x), Splat(kFormat.largest));
    const F32 normal = Max(magnitude, reinterpret_cast<F32>(U32{} + kLeastNormal));
    const U32 exponent = reinterpret_cast<U32>(normal) & 0x7F800000;
    const U32 rounder = exponent + (kShift << 23);
    const U32 sum = reinterpret_cast<U32>(magnitude + reinterpret_cast<F32>(rounder));
    return (sum - rounder + ((exponent - kLeastNormal) >> kShift)) | SignBitOf(x) >> 24;
  }
};

// One large group as floats, padded with zeros. The arithmetic is the same for every type.
struct QpolaGroup {
  static constexpr int kVectors = kQpolaLargeGroup / kLanes;
  static constexpr int kSmallVectors = kQpolaSmallGroup / kLanes;

  F32 gradients[kVectors];
  F32 values[kVectors];

  static F32 Signs(F32 x) { return (x > 0 ? Splat(1) : F32{}) - (x < 0 ? Splat(1) : F32{}); }

  // The group has `count` elements, from number `first` of its tensor.
  [[gnu::noinline]] void Step(const OptimizerStep& step, QpolaFormat format, uint32_t first,
                              int count) {
    F32 all_signs = {};
    for (const F32& g : gradients) all_signs += Signs(g);
    const float large_mean = SumOfLanes(all_signs) / count;
    for (int begin = 0; begin * kLanes < count; begin += kSmallVectors) {
      F32 signs = {};
      F32 magnitudes = {};
      for (int i = begin; i < begin + kSmallVectors; ++i) {
        signs += Signs(gradients[i]);
        magnitudes += MagnitudeOf(gradients[i]);
      }
      const float size = Min(kQpolaSmallGroup, count - begin * kLanes);
      const float agreement = (SumOfLanes(signs) / size + large_mean) / 2;
      const float typical = SumOfLanes(magnitudes) / size + step.epsilon;
      for (int i = begin; i < begin + kSmallVectors; ++i) {
        const F32 conflict = 1 - Signs(gradients[i]) * agreement;
        const F32 share = HyperbolicTangent(gradients[i] / typical * (1 / format.saturation));
        const F32 move = share * format.saturation * step.learning_rate;
        const F32 moved = MulAdd(kQpolaDamping * conflict - 1, move, values[i]);
        const F32 largest = Splat(format.largest);
        values[i] = Max(-largest, Min(largest, FiniteOr(moved, values[i])));
        if (format.dither > 0) values[i] += format.dither * Dither(first + i * kLanes, conflict);
      }
    }
  }

  static F32 Dither(uint32_t first, F32 conflict) {
    const U32 indices = reinterpret_cast<U32>(LaneIndices()) + first;
    const U32 hashes = (indices * kQpolaMultiplier + kQpolaIncrement) & 0xFFFFFF;
    const F32 uniform = ToFloat(reinterpret_cast<I32>(hashes)) * 0x1p-24F;
    return (1 + kQpolaDitherGain * conflict) * (uniform - 0.5F);
  }
};

template <ParameterType kType>
void QpolaOfType(const OptimizerStep& step, int64_t first, int count, const void* gradients,
                 void* values) {
  using Codec = ParameterCodec<kType>;
  constexpr size_t kBytes = Codec::kFormat.bytes;
  for (const int64_t end = first + count; first < end; first += kQpolaLargeGroup) {
    const int size = Min(kQpolaLargeGroup, static_cast<int>(end - first));
    const uint8_t* g = static_cast<const uint8_t*>(gradients) + first * kBytes;
    uint8_t* const place = static_cast<uint8_t*>(values) + first * kBytes;
    uint8_t* p = place;
    alignas(F32) uint8_t padded[2][kQpolaLargeGroup * kBytes];
    if (size < kQpolaLargeGroup) {
      std::memset(padded, 0, sizeof(padded));
      g = static_cast<uint8_t*>(std::memcpy(padded[0], g, size * kBytes));
      p = static_cast<uint8_t*>(std::memcpy(padded[1], p, size * kBytes));
    }
    QpolaGroup group;
    for (int i = 0; i < QpolaGroup::kVectors; ++i) {
      group.gradients[i] = Codec::Read(g + i * kLanes * kBytes);
      group.values[i] = Codec::Read(p + i * kLanes * kBytes);
    }
    group.Step(step, Codec::kFormat, first, size);
    for (int i = 0; i < QpolaGroup::kVectors; ++i) {
      Codec::Write(group.values[i], p + i * kLanes * kBytes);
    }
    if (p != place) std::memcpy(place, p, size * kBytes);
  }
}

inline void QpolaElements(const OptimizerStep& step, ParameterType type, int64_t first, int count,
                          const void* gradients, void* values) {
  using enum ParameterType;
  static constexpr decltype(&QpolaOfType<kF32>) kByType[] = {
      QpolaOfType<kF32>,  QpolaOfType<kF16>,  QpolaOfType<kBF16>,
      QpolaOfType<kInt8>, QpolaOfType<kE4M3>, QpolaOfType<kE5M2>};
  kByType[static_cast<int>(type)](step, first, count, gradients, values);
}

inline void AdamWElements(const AdamWFactors& factors, int count, const float* gradients,
                          float* values, float* first_moments, float* second_moments) {
  const AdamWFactors f = factors;
  ForEachVector(count, [&](int i, int lanes) {
    const F32 g = LoadSome(gradients + i, lanes) * f.gradient_scale;
    const F32 m = f.beta1 * LoadSome(first_moments + i, lanes) + (1 - f.beta1) * g;
    const F32 v = f.beta2 * LoadSome(second_moments + i, lanes) + (1 - f.beta2) * g * g;
    const F32 move = f.rate * m / (SquareRoot(v) * f.root_correction + f.epsilon);
    StoreSome(f.decay * LoadSome(values + i, lanes) - move, lanes, values + i);
    StoreSome(m, lanes, first_moments + i);
    StoreSome(v, lanes, second_moments + i);
  });
}

}  // namespace
}  // namespace nibble::cpu
