// Expands packed weights (see PackedMatrix) into floats, from anywhere within their panels.
#pragma once

#include "kernels/cpu/simd/panel_reader.h"

namespace nibble::cpu {
namespace {

inline F32 LoadOfType(DType type, const uint8_t* from, int vector) {
  if (type == DType::kF32) return Load(from + vector * kVectorBytes<DType::kF32>);
  from += vector * kVectorBytes<DType::kF16>;
  return type == DType::kF16 ? LoadF16(from) : LoadBF16(from);
}

// Where the parts of one block lie in the stream of every panel.
struct BlockPlace {
  BlockPlace(const WeightFormat& format, int col) : block(col % kSuperGroupCols / kBlockCols) {
    const int super_bytes = SuperGroupBytes(format);
    const int group_bytes = GroupBytes(format);
    // What follows the factors of the super-group of `at`, and `num_groups` groups.
    const auto after = [&](int at, int num_groups) {
      return at / kBlockCols * format.bits * kCacheLine + num_groups * group_bytes +
             (at / kSuperGroupCols + 1) * super_bytes;
    };
    const int super_col = col / kSuperGroupCols * kSuperGroupCols;
    super_group = after(super_col, super_col / format.group_size) - super_bytes;
    const int first = col / format.group_size;
    const int last = format.group_size < kBlockCols ? first + 1 : first;
    groups[0] = after(first * format.group_size, first);
    groups[1] = after(last * format.group_size, last);
    levels = after(col, last + 1);
  }

  int block;  // Within the super-group.
  int super_group;
  int groups[2];  // Of each half of the block.
  int levels;
};

// weight = scale * level + base
struct LevelLine {
  F32 scale;
  F32 base;
};

inline LevelLine ReadLevelLine(const WeightFormat& format, const uint8_t* super_group,
                               const uint8_t* group, int vector) {
  const uint8_t* factors = format.two_level ? super_group : group;
  const int factor_bytes = FactorBytes(format.type);
  const uint8_t* second = group + (format.two_level ? kPanelRows : factor_bytes) + vector * kLanes;
  F32 scale = LoadOfType(format.type, factors, vector);
  if (format.two_level) scale *= ToFloat(LoadI8(group + vector * kLanes));
  if (format.has_offsets) {
    const F32 offset = LoadOfType(format.type, factors + factor_bytes, vector);
    return {scale, format.two_level ? offset * ToFloat(LoadU8(second)) : offset};
  }
  const I32 zeros = format.has_zeros ? LoadU8(second) : (1 << (format.bits - 1)) + I32{};
  return {scale, -scale * ToFloat(zeros)};
}

template <int kBits>
void ExpandQuantized(const WeightFormat& format, const uint8_t* panel, const BlockPlace& place,
                     ExpandedBlock& out) {
  const uint8_t* group = panel + place.groups[0];
  alignas(kCacheLine) PairedSteps steps;
  if (HasPairedSteps(format)) {
    UnpackSteps(panel + place.super_group + 2 * FactorBytes(format.type), steps);
    group = reinterpret_cast<const uint8_t*>(steps[place.block]);
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    LevelLine line = ReadLevelLine(format, panel + place.super_group, group, v);
    NIBBLE_FOR(run, kBlockRuns) {
      if (run == kBlockRuns / 2 && place.groups[1] != place.groups[0]) {
        line = ReadLevelLine(format, panel + place.super_group, panel + place.groups[1], v);
      }
      const U32 levels = UnpackRun<kBits>(panel + place.levels, run, v);
      NIBBLE_FOR(i, kRunCols) {
        const F32 level = ToFloat(reinterpret_cast<I32>(levels >> 8 * i & 0xFF));
        Store(MulAdd(level, line.scale, line.base), out[run * kRunCols + i] + v * kLanes);
      }
    }
  }
}

inline void ExpandPlain(const PackedMatrix& matrix, const uint8_t* panel, int col,
                        ExpandedBlock& out) {
  const DType type = matrix.format.type;
  for (int i = 0; i < kBlockCols; ++i, ++col) {
    const uint8_t* column = panel + col * FactorBytes(type);
    NIBBLE_FOR(v, kPanelVectors) {
      Store(col < matrix.cols ? LoadOfType(type, column, v) : F32{}, out[i] + v * kLanes);
    }
  }
}

inline void FetchBytes(const uint8_t* from, int count) {
  for (int i = 0; i < count + kCacheLine; i += kCacheLine) FetchToSecondCache(from + i);
}

// Fetches the same block of later panels, which are too far apart for the hardware to foresee.
inline void Expand(const PackedMatrix& matrix, int first_panel, int count, int col,
                   ExpandedBlock* out) {
  const WeightFormat& format = matrix.format;
  const int inside = Min(count, (matrix.rows + kPanelRows - 1) / kPanelRows - first_panel);
  constexpr int kPanelsAhead = 4;
  const size_t ahead = kPanelsAhead * matrix.panel_stride;
  const uint8_t* panel = matrix.data + first_panel * matrix.panel_stride;
  if (inside < count) std::memset(out + inside, 0, (count - inside) * sizeof(ExpandedBlock));
  if (format.bits == 0) {
    const int column_bytes = FactorBytes(format.type);
    for (int i = 0; i < inside; ++i, panel += matrix.panel_stride) {
      FetchBytes(panel + ahead + col * column_bytes, kBlockCols * column_bytes);
      ExpandPlain(matrix, panel, col, out[i]);
    }
    return;
  }
  const auto expand = format.bits == 4   ? ExpandQuantized<4>
                      : format.bits == 5 ? ExpandQuantized<5>
                      : format.bits == 6 ? ExpandQuantized<6>
                                         : ExpandQuantized<8>;
  const BlockPlace place(format, col);
  for (int i = 0; i < inside; ++i, panel += matrix.panel_stride) {
    if (format.two_level) FetchBytes(panel + ahead + place.super_group, SuperGroupBytes(format));
    FetchBytes(panel + ahead + place.groups[0], kCacheLine);
    FetchBytes(panel + ahead + place.levels, format.bits * kCacheLine);
    expand(format, panel, place, out[i]);
  }
}

}  // namespace
}  // namespace nibble::cpu
