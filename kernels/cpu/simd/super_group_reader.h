// Reads a two-level panel (see PackedMatrix) a super-group at a time, with its scales' steps left
// as integers.
#pragma once

#include "kernels/cpu/simd/panel_reader.h"

namespace nibble::cpu {
namespace {

// A super-group adds Scales() * the sum of its spans' Steps() * their products, and then each
// block's Offsets() * the activations' centering.
template <typename Form>
class PackedSuperGroup {
 public:
  static constexpr int kFactorBytes = kPanelRows * sizeof(uint16_t);
  static constexpr int kHeadBytes =
      Form::kOffsets ? 2 * kFactorBytes + kPairedStepsBytes : kFactorBytes;
  static constexpr int kStepBytes = Form::kOffsets ? 0 : Form::kSpans * kPanelRows;
  static constexpr int kBlockBytes = kStepBytes + Form::kBits * kCacheLine;
  static constexpr int kBytes = kHeadBytes + kSuperGroupBlocks * kBlockBytes;
  static_assert(Form::kSpans == 1 || !Form::kOffsets, "a block has one offset");

  NIBBLE_INLINE static bool Reads(const WeightFormat& format) {
    return format.two_level && format.type == DType::kF16 && !format.has_zeros &&
           format.has_offsets == Form::kOffsets && format.group_size * Form::kSpans == kBlockCols;
  }

  // `steps` is only room, as PanelReader's is.
  NIBBLE_INLINE PackedSuperGroup(const uint8_t* panel, int first_block, PairedSteps& steps)
      : at_(panel + first_block / kSuperGroupBlocks * kBytes), steps_(steps) {
    if (Form::kOffsets) UnpackSteps(at_ + 2 * kFactorBytes, steps);
  }

  NIBBLE_INLINE const uint8_t* start() const { return at_; }

  NIBBLE_INLINE const uint8_t* Block(int index) const {
    return at_ + kHeadBytes + index * kBlockBytes;
  }

  NIBBLE_INLINE U32 Levels(int block, int run, int vector) const {
    return PreparedRun<Form>(Block(block) + kStepBytes, run, vector);
  }

  NIBBLE_INLINE U32 Steps(int block, int span, int vector) const {
    const uint8_t* steps = Form::kOffsets ? steps_[block][0] : Block(block) + span * kPanelRows;
    return Form::Dot::LoadSteps(steps + vector * kLanes);
  }

  NIBBLE_INLINE F32 Scales(int vector) const { return Factor(0, vector); }

  NIBBLE_INLINE F32 Offsets(int block, int vector) const {
    const auto step = [&](int index) {
      return ToFloat(LoadU8(steps_[block][index] + vector * kLanes));
    };
    const F32 offsets = Factor(1, vector) * Form::kOffsetUnit * step(1);
    return Form::Dot::kCentered ? offsets - Scales(vector) * step(0) : offsets;
  }

 private:
  NIBBLE_INLINE F32 Factor(int index, int vector) const {
    return LoadF16(at_ + index * kFactorBytes + vector * kVectorBytes<DType::kF16>);
  }

  const uint8_t* at_;
  const PairedSteps& steps_;
};

// A super-group that has been unpacked for many tokens to use.
template <typename Form>
struct alignas(kCacheLine) UnpackedSuperGroup {
  U32 levels[kSuperGroupBlocks][kBlockRuns][kPanelVectors];
  U32 steps[kSuperGroupBlocks][Form::kSpans][kPanelVectors];
  F32 scales[kPanelVectors];
  F32 offsets[kSuperGroupBlocks][kPanelVectors];

  NIBBLE_INLINE U32 Levels(int block, int run, int v) const { return levels[block][run][v]; }
  NIBBLE_INLINE U32 Steps(int block, int span, int v) const { return steps[block][span][v]; }
  NIBBLE_INLINE F32 Scales(int v) const { return scales[v]; }
  NIBBLE_INLINE F32 Offsets(int block, int v) const { return offsets[block][v]; }
};

// A packed super-group that leaves whatever is read of it in an unpacked one.
template <typename Form>
struct UnpackingSuperGroup {
  PackedSuperGroup<Form> from;
  UnpackedSuperGroup<Form>& to;

  NIBBLE_INLINE U32 Levels(int block, int run, int v) const {
    return to.levels[block][run][v] = from.Levels(block, run, v);
  }

  NIBBLE_INLINE U32 Steps(int block, int span, int v) const {
    return to.steps[block][span][v] = from.Steps(block, span, v);
  }

  NIBBLE_INLINE F32 Scales(int v) const { return to.scales[v] = from.Scales(v); }

  NIBBLE_INLINE F32 Offsets(int block, int v) const {
    return to.offsets[block][v] = from.Offsets(block, v);
  }
};

// One block of any of these, as MultiplySpan takes it.
template <typename SuperGroup>
struct BlockOf {
  const SuperGroup& group;
  int index;

  NIBBLE_INLINE U32 Levels(int run, int vector) const { return group.Levels(index, run, vector); }
};

}  // namespace
}  // namespace nibble::cpu
