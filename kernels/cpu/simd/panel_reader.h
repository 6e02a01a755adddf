// Unpacks the stream of a quantized panel (see PackedMatrix) into vectors, a block at a time.
#pragma once

#include "kernels/cpu/simd/tile.h"

namespace nibble::cpu {
namespace {

// What the arithmetic needs to know of a format. A span is the columns of a block that share a
// scale. Without offsets, every zero is the middle level.
template <int kBitsOfLevel, int kSpansOfBlock, bool kHasOffsets>
struct BlockForm {
  static constexpr int kBits = kBitsOfLevel;
  static constexpr int kSpans = kSpansOfBlock;
  static constexpr bool kOffsets = kHasOffsets;
  static constexpr float kLevelUnit = 1 << (8 - kBits);
  // Turns an offset into the factor of the activations' centering.
  static constexpr float kOffsetUnit = -kLevelUnit / kMiddleLevel;
  static constexpr int kSpanRuns = kBlockRuns / kSpans;
  using Dot = IntegerDot<kBits, kSpanRuns>;
};

// A span adds scales * its product + offsets * the activations' centering to a panel's sums,
// which are too large by Form::kLevelUnit until the end.
struct SpanFactors {
  F32 scales[kPanelVectors];
  F32 offsets[kPanelVectors];
};

// One vector of a run, with a level in each byte from bit kLowBit up.
template <int kBits, int kLowBit = 0>
NIBBLE_INLINE U32 UnpackRun(const uint8_t* lines, int run, int vector) {
  U32 levels = {};
  int to = kLowBit;
  NIBBLE_UNROLL
  for (const LevelPiece& piece : kLevelPieces<kBits>[run]) {
    if (piece.width == 0) break;
    auto bytes =
        reinterpret_cast<U32>(Load(lines + piece.line * kCacheLine + vector * sizeof(U32)));
    const uint32_t mask = 0x01010101U * ((1U << piece.width) - 1);
    if constexpr (kLowBit == 0) {
      // Masking first lets the mask's instruction do the load.
      bytes &= mask << piece.shift;
      if (piece.shift != 0) Pin(bytes);
      levels |= bytes >> (piece.shift - to);
    } else {
      // Masking last lets one instruction both mask and merge.
      levels |= (to < piece.shift ? bytes >> (piece.shift - to) : bytes << (to - piece.shift)) &
                mask << to;
    }
    to += piece.width;
  }
  return levels;
}

// The same as Form's dot product takes it.
template <typename Form>
NIBBLE_INLINE U32 PreparedRun(const uint8_t* lines, int run, int vector) {
  return Form::Dot::Prepare(UnpackRun<Form::kBits, Form::Dot::kLowBit>(lines, run, vector));
}

NIBBLE_INLINE void UnpackSteps(const uint8_t* lines, PairedSteps& steps) {
  NIBBLE_FOR(run, kStepRuns) {
    NIBBLE_FOR(v, kPanelVectors) {
      const U32 bytes = UnpackRun<kStepBits>(lines, run, v);
      std::memcpy(reinterpret_cast<uint8_t*>(steps) + run * kCacheLine + v * sizeof(U32), &bytes,
                  sizeof(U32));
    }
  }
}

// For a lone tile. Fetches the levels of a block that lies ahead, and a line more for its scales.
// The factors that start a super-group with offsets are more than that, and take a call of their
// own.
template <typename Form, int kTokens>
NIBBLE_INLINE void FetchAhead(FetchStyle style, const uint8_t* position) {
  if (kTokens == 1 && style == FetchStyle::kSparse) {
    return FetchToSecondCache(position + kSparseFetchBytes);
  }
  FetchLines<Form::kBits + 1>(style, position);
}

// For two or more tiles that take turns with a chunk of blocks. Each fetches its share of a later
// chunk, so that memory works all the time, and not only while the first tile unpacks.
template <typename Form>
class SharedFetcher {
 public:
  NIBBLE_INLINE SharedFetcher(const uint8_t* chunk, int num_tiles)
      : at_(chunk + kFromMemoryBytes), step_(kBlockBytes / num_tiles) {}

  // To be called by every tile for every block.
  NIBBLE_INLINE void Fetch() {
    NIBBLE_FOR(line, kLargestShareLines) FetchFromMemory(style_, at_ + line * kCacheLine);
    at_ += step_;
  }

 private:
  static constexpr int kBlockBytes = Form::kBits * kCacheLine + 40;  // No less than GGUF's.
  static constexpr int kLargestShareLines = Form::kBits / 2 + 1;     // Half a block.

  const uint8_t* at_;
  int step_;
  FetchStyle style_ = BestFetchStyle();
};

// A block that is still packed.
template <typename Form>
struct PackedBlock {
  const uint8_t* lines;
  SpanFactors spans[Form::kSpans];

  NIBBLE_INLINE U32 Levels(int run, int vector) const {
    return PreparedRun<Form>(lines, run, vector);
  }

  NIBBLE_INLINE const SpanFactors& Factors(int span) const { return spans[span]; }
};

// A block that has been unpacked for many tokens to use.
template <typename Form>
struct UnpackedBlock {
  U32 levels[kBlockRuns][kPanelVectors];
  SpanFactors spans[Form::kSpans];

  NIBBLE_INLINE U32 Levels(int run, int vector) const { return levels[run][vector]; }
  NIBBLE_INLINE const SpanFactors& Factors(int span) const { return spans[span]; }
};

// A packed block that leaves whatever is read of it in an unpacked one.
template <typename Form>
struct UnpackingBlock {
  const PackedBlock<Form>& from;
  UnpackedBlock<Form>& to;

  NIBBLE_INLINE U32 Levels(int run, int vector) const {
    return to.levels[run][vector] = from.Levels(run, vector);
  }

  NIBBLE_INLINE const SpanFactors& Factors(int span) const {
    NIBBLE_FOR(v, kPanelVectors) {
      to.spans[span].scales[v] = from.spans[span].scales[v];
      if (Form::kOffsets) to.spans[span].offsets[v] = from.spans[span].offsets[v];
    }
    return from.spans[span];
  }
};

template <typename Form>
class PanelReader {
 public:
  // `steps` is only room. As a member, it would keep the other members out of registers.
  NIBBLE_INLINE PanelReader(const WeightFormat& format, const uint8_t* panel, PairedSteps& steps)
      : format_(format), at_(panel), steps_(steps) {}

  NIBBLE_INLINE const uint8_t* position() const { return at_; }

  // Valid until the next call.
  NIBBLE_INLINE const PackedBlock<Form>& Next() {
    if (__builtin_expect(col_ == group_end_, true)) {
      if (format_.two_level && col_ % kSuperGroupCols == 0) ReadSuperGroup();
      ReadGroup(block_.spans[0]);
      if constexpr (Form::kSpans == 2) {
        if (Form::kOffsets && format_.group_size >= kBlockCols) {
          block_.spans[1] = block_.spans[0];
        } else {
          ReadGroup(block_.spans[1]);
        }
      }
    }
    block_.lines = Take(Form::kBits * kCacheLine);
    col_ += kBlockCols;
    return block_;
  }

 private:
  static constexpr int kMiddle = 1 << (Form::kBits - 1);
  static constexpr int kCenter = Form::Dot::kCentered ? kMiddle : 0;

  NIBBLE_INLINE bool HasOffsets() const { return Form::kOffsets && format_.has_offsets; }

  NIBBLE_INLINE const uint8_t* Take(int bytes) { return (at_ += bytes) - bytes; }

  template <DType kType>
  NIBBLE_INLINE void ReadAs(F32 (&values)[kPanelVectors]) {
    NIBBLE_FOR(v, kPanelVectors) values[v] = LoadTyped<kType>(Take(kVectorBytes<kType>));
  }

  NIBBLE_INLINE void Read(F32 (&values)[kPanelVectors]) {
    if (__builtin_expect(format_.type == DType::kF16, true)) return ReadAs<DType::kF16>(values);
    if (format_.type == DType::kBF16) return ReadAs<DType::kBF16>(values);
    ReadAs<DType::kF32>(values);
  }

  NIBBLE_INLINE void ReadFactors(SpanFactors& factors) {
    Read(factors.scales);
    if (!HasOffsets()) return;
    Read(factors.offsets);
    NIBBLE_FOR(v, kPanelVectors) factors.offsets[v] *= Form::kOffsetUnit;
  }

  NIBBLE_INLINE void ReadSuperGroup() {
    ReadFactors(super_group_);
    if (HasOffsets()) UnpackSteps(Take(kPairedStepsBytes), steps_);
  }

  NIBBLE_INLINE void ReadSteps(SpanFactors& span) {
    if (HasOffsets()) {
      const auto& pair = steps_[static_cast<unsigned>(col_) / kBlockCols % kSuperGroupBlocks];
      NIBBLE_FOR(v, kPanelVectors) {
        span.scales[v] = super_group_.scales[v] * ToFloat(LoadU8(pair[0] + v * kLanes));
        span.offsets[v] = super_group_.offsets[v] * ToFloat(LoadU8(pair[1] + v * kLanes));
      }
      return;
    }
    NIBBLE_FOR(v, kPanelVectors) {
      span.scales[v] = super_group_.scales[v] * ToFloat(LoadI8(Take(kLanes)));
    }
  }

  NIBBLE_INLINE void ReadGroup(SpanFactors& span) {
    group_end_ += format_.group_size;
    if (format_.two_level) {
      ReadSteps(span);
    } else {
      ReadFactors(span);
    }
    if (HasOffsets()) {
      if (kCenter != 0) {
        NIBBLE_FOR(v, kPanelVectors) span.offsets[v] -= span.scales[v];
      }
    } else if (Form::kOffsets) {
      NIBBLE_FOR(v, kPanelVectors) {
        const I32 zeros = format_.has_zeros ? LoadU8(Take(kLanes)) : kMiddle + I32{};
        span.offsets[v] = span.scales[v] * (ToFloat(kCenter - zeros) * Form::kOffsetUnit);
      }
    }
  }

  const WeightFormat format_;
  const uint8_t* at_;
  PairedSteps& steps_;
  int col_ = 0;
  int group_end_ = 0;
  SpanFactors super_group_ = {};
  PackedBlock<Form> block_ = {};
};

}  // namespace
}  // namespace nibble::cpu
