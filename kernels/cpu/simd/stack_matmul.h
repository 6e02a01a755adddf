// Integer products of gradients with transposed weights, a stack of panels at a time.
//
// AVX2 multiplies bytes twice as fast as floats only while its sums stay 16 bits wide, and each of
// them takes in half a stack. No bound on single levels could keep 32 products within that, but one
// on the lengths of the two vectors does, by the Cauchy-Schwarz inequality. Rounding then costs
// either side about 1% of its typical value, however its values are spread.
#pragma once

#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

constexpr int kStackBits = 7;
constexpr int kStackMiddle = 1 << (kStackBits - 1);
using StackDot = IntegerDot<kStackBits, kPanelRows>;
static_assert(kStackPanels == kRunCols);

// The greatest lengths of half a stack. Rounding may add sqrt(32) / 2 to each.
constexpr float kGradientLength = 190;
constexpr float kWeightLength = 167;
static_assert((kGradientLength + 2.84F) * (kWeightLength + 2.84F) <= 32767);

using StackValues = F32[kStackPanels][kPanelVectors];

// As integers, magnitudes keep their order and NaN is the largest.
inline I32 LargerMagnitudes(I32 a, I32 b) { return a > b ? a : b; }

NIBBLE_INLINE F32 LaneMagnitudes(const StackValues& values) {
  I32 largest = {};
  NIBBLE_FOR(p, kStackPanels) {
    NIBBLE_FOR(v, kPanelVectors) {
      largest = LargerMagnitudes(largest, reinterpret_cast<I32>(values[p][v]) & 0x7FFFFFFF);
    }
  }
  return reinterpret_cast<F32>(largest);
}

NIBBLE_INLINE F32 LaneSquares(const StackValues& values, int half) {
  F32 squares = {};
  NIBBLE_FOR(p, 2) {
    NIBBLE_FOR(v, kPanelVectors) {
      squares = MulAdd(values[2 * half + p][v], values[2 * half + p][v], squares);
    }
  }
  return squares;
}

// Of the longer half.
NIBBLE_INLINE float SquaredLength(const StackValues& values) {
  const float first = SumOfLanes(LaneSquares(values, 0));
  const float second = SumOfLanes(LaneSquares(values, 1));
  return first > second ? first : second;
}

// The low byte of each lane is its level.
NIBBLE_INLINE U32 RoundToLevels(F32 values, float factor, int middle) {
  return reinterpret_cast<U32>(MulAdd(values, Splat(factor), Splat(kRounder + middle)));
}

inline void QuantizeGradientBlock(const float* in, GradientBlock& out) {
  StackValues values;
  NIBBLE_FOR(p, kStackPanels) {
    NIBBLE_FOR(v, kPanelVectors) values[p][v] = Load(in + p * kPanelRows + v * kLanes);
  }
  const auto largest = __builtin_bit_cast(
      float, ReduceLanes(reinterpret_cast<I32>(LaneMagnitudes(values)), LargerMagnitudes));
  // Gradients may be of any size, so they are brought near 1 before they are squared.
  const float inverse = largest > 1e-30F ? 127 / largest : 0;
  NIBBLE_FOR(p, kStackPanels)
    NIBBLE_FOR(v, kPanelVectors) values[p][v] *= inverse;
  const float length = __builtin_sqrtf(SquaredLength(values));
  const float shrink = length > kGradientLength ? kGradientLength / length : 1;

  I32 sums[2] = {};
  NIBBLE_FOR(v, kPanelVectors) {
    U32 runs = {};
    NIBBLE_FOR(p, kStackPanels) {
      const U32 top = RoundToLevels(values[p][v], shrink, 0) << 24;
      runs |= top >> (24 - 8 * p);
      sums[p / 2] += reinterpret_cast<I32>(top) >> 24;
    }
    std::memcpy(out.levels + v * kLanes, &runs, sizeof(runs));
  }
  int total = 0;
  NIBBLE_FOR(half, 2) {
    const int sum = ReduceLanes(sums[half], [](I32 a, I32 b) { return a + b; });
    out.pair_centerings[half] = static_cast<int16_t>(-kStackMiddle * sum);
    total += sum;
  }
  out.scale = largest / (127 * shrink);
  out.centering = out.scale * (-kMiddleLevel * total);
}

inline void QuantizeGradients(const float* in, int count, size_t stride, GradientBlock* out) {
  int i = 0;
  for (; i + kStackRows <= count; i += kStackRows) {
    QuantizeGradientBlock(in + i, out[i / kStackRows * stride]);
  }
  if (i == count) return;
  float padded[kStackRows] = {};
  std::memcpy(padded, in + i, (count - i) * sizeof(float));
  QuantizeGradientBlock(padded, out[i / kStackRows * stride]);
}

// kPanelRows columns of a stack, a column to a lane.
struct TurnedStack {
  U32 levels[kPanelRows][kPanelVectors];  // By run.
  F32 scales[kPanelVectors];
};

NIBBLE_INLINE void LoadStackColumn(const ExpandedBlock* stack, int col, StackValues& values) {
  NIBBLE_FOR(p, kStackPanels) {
    NIBBLE_FOR(v, kPanelVectors) values[p][v] = Load(stack[p][col] + v * kLanes);
  }
}

// Two loops, so that no column's rounding waits for its square root.
inline void TurnStack(const ExpandedBlock* stack, int first_col, TurnedStack& out) {
  float steps[kPanelRows];
  for (int i = 0; i < kPanelRows; ++i) {
    StackValues values;
    LoadStackColumn(stack, first_col + i, values);
    const float by_length = __builtin_sqrtf(SquaredLength(values)) * (1 / kWeightLength);
    const float by_largest = MaxOfLanes(LaneMagnitudes(values)) * (1.F / (kStackMiddle - 1));
    // The floor keeps out weights whose squares vanish.
    steps[i] = (by_length > by_largest ? by_length : by_largest) + 1e-18F;
  }
  float inverses[kPanelRows];
  NIBBLE_FOR(v, kPanelVectors) {
    Store(1 / Load(steps + v * kLanes), inverses + v * kLanes);
    out.scales[v] = Load(steps + v * kLanes) * (1.F / (1 << (8 - kStackBits)));
  }
  U32 columns[kPanelRows][kPanelVectors];
  for (int i = 0; i < kPanelRows; ++i) {
    StackValues values;
    LoadStackColumn(stack, first_col + i, values);
    NIBBLE_FOR(v, kPanelVectors) {
      U32 runs = RoundToLevels(values[0][v], inverses[i], kStackMiddle) & 0xFF;
      NIBBLE_UNROLL
      for (int p = 1; p < kStackPanels; ++p) {
        // Two bytes or more shift the bits of the rounder out.
        const U32 levels = RoundToLevels(values[p][v], inverses[i], kStackMiddle) << 8 * p;
        runs |= p == 1 ? levels & 0xFF00 : levels;
      }
      columns[i][v] = StackDot::Prepare(runs);
    }
  }
  for (int i = 0; i < kPanelRows; i += 4) {
    NIBBLE_FOR(j, kPanelRows / 4) {
      TransposeFour(reinterpret_cast<const float*>(columns[i]) + 4 * j, kPanelRows,
                    reinterpret_cast<float*>(out.levels[4 * j]) + i, kPanelRows);
    }
  }
}

template <int kTokens>
[[gnu::noinline]] void AddStackTile(const TurnedStack& stack, const GradientBlock* in,
                                    float* sums) {
  Tile<I32, kTokens> dots = {};
  NIBBLE_FOR(run, kPanelRows) {
    U32 levels[kPanelVectors];
    NIBBLE_FOR(v, kPanelVectors) Pin(levels[v] = stack.levels[run][v]);
    NIBBLE_FOR(t, kTokens) {
      const U32 inputs = SplatWord(in[t].levels[run]);
      const U32 centering = SplatWord(in[t].pair_centerings);
      NIBBLE_FOR(v, kPanelVectors) {
        Pin(dots[t][v] = run == 0 ? StackDot::Start(levels[v], inputs, centering)
                                  : StackDot::Add(dots[t][v], levels[v], inputs));
      }
    }
  }
  NIBBLE_FOR_TILE(t, v) {
    const F32 dot = ToFloat(StackDot::Total(dots[t][v]));
    const F32 term = StackDot::kCentered ? dot * in[t].scale
                                         : MulAdd(dot, Splat(in[t].scale), Splat(in[t].centering));
    float* sum = sums + t * kBlockCols + v * kLanes;
    Store(MulAdd(term, stack.scales[v], Load(sum)), sum);
  }
}

inline void MultiplyStack(const ExpandedBlock* stack, const GradientBlock* in, int num_tokens,
                          float* sums) {
  for (int col = 0; col < kBlockCols; col += kPanelRows) {
    TurnedStack turned;
    TurnStack(stack, col, turned);
    int token = 0;
    for (; token + kIntegerTileTokens <= num_tokens; token += kIntegerTileTokens) {
      AddStackTile<kIntegerTileTokens>(turned, in + token, sums + token * kBlockCols + col);
    }
    for (; token < num_tokens; ++token) {
      AddStackTile<1>(turned, in + token, sums + token * kBlockCols + col);
    }
  }
}

}  // namespace
}  // namespace nibble::cpu
