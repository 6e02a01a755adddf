#include "engine/checkpoint/gguf/blocks.h"

#include <cstring>
#include <utility>

namespace nibble {
namespace {

// The compiler's own vectors, which every 64-bit CPU has at this width.
using ByteLanes = uint8_t __attribute__((vector_size(16)));
using PairLanes = uint16_t __attribute__((vector_size(16)));
using HalfByteLanes = uint8_t __attribute__((vector_size(8)));

template <typename T>
T BlockField(const uint8_t* bytes) {
  T field;
  std::memcpy(&field, bytes, sizeof(T));
  return field;
}

template <typename T>
void PutLevels(uint8_t* out, T levels) {
  std::memcpy(out, &levels, sizeof(T));
}

// The K types' factors are often subnormal, on which F16ToFloat would stall the processor.
inline float BlockFactor(const uint8_t* bytes) {
  const auto bits = BlockField<uint16_t>(bytes);
  if ((bits & 0x7C00) != 0) return F16ToFloat(bits);
  return static_cast<float>(bits & 0x3FF) * ((bits & 0x8000) != 0 ? -0x1p-24F : 0x1p-24F);
}

// Packs the low nibbles of 16 bytes into 8 bytes, and the high ones into 8 others.
inline void SeparateNibbles(const uint8_t* bytes, uint8_t* low, uint8_t* high) {
  const auto pairs = BlockField<PairLanes>(bytes);
  PutLevels(low, __builtin_convertvector((pairs & 0xF) | ((pairs >> 4) & 0xF0), HalfByteLanes));
  PutLevels(high,
            __builtin_convertvector(((pairs >> 4) & 0xF) | ((pairs >> 8) & 0xF0), HalfByteLanes));
}

// Bit i of `bits` becomes bit 4 of byte i.
inline uint64_t SpreadFifthBits(uint8_t bits) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  return ((((bits * kOnes) & 0x8040201008040201) + 0x7F * kOnes) >> 3) & (0x10 * kOnes);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps an offset, perhaps 32 fifth bits, and 16 bytes of
// which byte j holds levels j and j + 16.
template <int kBits, bool kHasOffset>
void DecodeNibbleBlocks(const uint8_t* block, size_t count, const WeightRows& out) {
  constexpr int kFifthBitsAt = kHasOffset ? 4 : 2;
  constexpr int kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);
  constexpr uint64_t kLowNibbles = 0x0F0F0F0F0F0F0F0F;
  const WeightRows to = out;  // Stores of bytes cannot alias a copy.
  for (size_t i = 0; i < count; ++i, block += kNibblesAt + 16) {
    to.scales[i] = BlockFactor(block);
    if constexpr (kHasOffset) to.offsets[i] = BlockFactor(block + 2);
    if constexpr (kBits == 4) {
      SeparateNibbles(block + kNibblesAt, to.values + i * 16, to.values + i * 16 + 8);
    } else {
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) {
        const uint64_t low =
            BlockField<uint64_t>(block + kNibblesAt + part % 2 * 8) >> part / 2 * 4;
        PutLevels(to.values + i * 32 + part * 8,
                  (low & kLowNibbles) | SpreadFifthBits(block[kFifthBitsAt + part]));
      }
    }
  }
}

// Q8_0: a scale and 32 signed levels.
void DecodeByteBlocks(const uint8_t* block, size_t count, const WeightRows& out) {
  const WeightRows to = out;
  for (size_t i = 0; i < count; ++i, block += 34) {
    to.scales[i] = BlockFactor(block);
    PutLevels(to.values + i * 32, BlockField<ByteLanes>(block + 2) ^ 0x80);
    PutLevels(to.values + i * 32 + 16, BlockField<ByteLanes>(block + 18) ^ 0x80);
  }
}

// Two factors, then three words of 6-bit steps. The first holds scales 0 to 3 and the second their
// minimums. Those of groups 4 to 7 have a nibble in the third, and two bits atop the other words.
inline SuperGroup ReadSixBitSteps(const uint8_t* block) {
  const auto scales = BlockField<uint32_t>(block + 4);
  const auto minimums = BlockField<uint32_t>(block + 8);
  const auto nibbles = BlockField<uint32_t>(block + 12);
  const auto join = [](uint32_t word, uint32_t low) {
    return (word & 0x3F3F3F3F) | uint64_t{(low & 0x0F0F0F0F) | ((word >> 2) & 0x30303030)} << 32;
  };
  const uint64_t scale_steps = join(scales, nibbles);
  const uint64_t offset_steps = join(minimums, nibbles >> 4);
  SuperGroup group{.scale = BlockFactor(block), .offset = -BlockFactor(block + 2)};
  std::memcpy(group.scale_steps, &scale_steps, sizeof(scale_steps));
  std::memcpy(group.offset_steps, &offset_steps, sizeof(offset_steps));
  return group;
}

// Q4_K and Q5_K: the steps, perhaps 32 bytes whose bit g is group g's fifth, and four runs of 32
// bytes, each with one group in its low nibbles and the next in its high ones.
template <int kBits>
void DecodeOffsetSuperBlocks(const uint8_t* block, size_t count, const WeightRows& out) {
  constexpr int kNibblesAt = kBits == 4 ? 16 : 48;
  const WeightRows to = out;
  for (size_t i = 0; i < count; ++i, block += kNibblesAt + 128) {
    const SuperGroup group = ReadSixBitSteps(block);
    if (to.super_groups != nullptr) to.super_groups[i] = group;
    for (int g = 0; g < 8; ++g) to.scales[i * 8 + g] = group.scale * group.scale_steps[g];
    for (int g = 0; g < 8; ++g) to.offsets[i * 8 + g] = group.offset * group.offset_steps[g];
#pragma GCC unroll 8
    for (int piece = 0; piece < 8; ++piece) {
      const int run = piece / 2;
      const int half = piece % 2;
      const uint8_t* nibbles = block + kNibblesAt + piece * 16;
      if constexpr (kBits == 4) {
        uint8_t* levels = to.values + i * 128 + run * 32 + half * 8;
        SeparateNibbles(nibbles, levels, levels + 16);
      } else {
        uint8_t* levels = to.values + i * 256 + run * 64 + half * 16;
        const auto low = BlockField<PairLanes>(nibbles);
        const PairLanes fifth = BlockField<PairLanes>(block + 16 + half * 16) >> (2 * run);
        PutLevels(levels, (low & 0x0F0F) | ((fifth << 4) & 0x1010));
        PutLevels(levels + 32, ((low >> 4) & 0x0F0F) | ((fifth << 3) & 0x1010));
      }
    }
  }
}

// Q6_K: 128 bytes of nibbles, 64 of bit pairs, 16 signed steps and a factor. In each half of the
// block, level j has a nibble of byte j % 64 and a pair of byte j % 32.
void DecodeSixBitSuperBlocks(const uint8_t* block, size_t count, const WeightRows& out) {
  const WeightRows to = out;
  for (size_t i = 0; i < count; ++i, block += 210) {
    SuperGroup group{.scale = BlockFactor(block + 208)};
    std::memcpy(group.scale_steps, block + 192, sizeof(group.scale_steps));
    if (to.super_groups != nullptr) to.super_groups[i] = group;
    for (int g = 0; g < 16; ++g) to.scales[i * 16 + g] = group.scale * group.scale_steps[g];
#pragma GCC unroll 16
    for (int g = 0; g < 16; ++g) {
      const int half = g / 8;
      const int j = g % 8 * 16;
      const PairLanes low = BlockField<PairLanes>(block + half * 64 + j % 64) >> (j / 64 * 4);
      const PairLanes high =
          BlockField<PairLanes>(block + 128 + half * 32 + j % 32) >> (j / 32 * 2);
      PutLevels(to.values + i * 256 + g * 16, (low & 0x0F0F) | ((high << 4) & 0x3030));
    }
  }
}

constexpr WeightFormat OffsetFormat(int bits, bool two_level) {
  return {.bits = bits, .group_size = 32, .has_offsets = true, .two_level = two_level};
}

constexpr GgufType kGgufTypes[] = {
    {2, "Q4_0", 32, 18, {.bits = 4, .group_size = 32}, DecodeNibbleBlocks<4, false>},
    {3, "Q4_1", 32, 20, OffsetFormat(4, false), DecodeNibbleBlocks<4, true>},
    {6, "Q5_0", 32, 22, {.bits = 5, .group_size = 32}, DecodeNibbleBlocks<5, false>},
    {7, "Q5_1", 32, 24, OffsetFormat(5, false), DecodeNibbleBlocks<5, true>},
    {8, "Q8_0", 32, 34, {.bits = 8, .group_size = 32}, DecodeByteBlocks},
    {12, "Q4_K", 256, 144, OffsetFormat(4, true), DecodeOffsetSuperBlocks<4>},
    {13, "Q5_K", 256, 176, OffsetFormat(5, true), DecodeOffsetSuperBlocks<5>},
    {14,
     "Q6_K",
     256,
     210,
     {.bits = 6, .group_size = 16, .two_level = true},
     DecodeSixBitSuperBlocks},
    {1, "F16", 1, 2, {.type = DType::kF16}},
    {30, "BF16", 1, 2, {.type = DType::kBF16}},
    {0, "F32", 1, 4, {.type = DType::kF32}},
};

constexpr std::pair<uint32_t, std::string_view> kUnservedGgufTypes[] = {
    {9, "Q8_1"},     {10, "Q2_K"},  {11, "Q3_K"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},
    {18, "IQ3_XXS"}, {19, "IQ1_S"}, {20, "IQ4_NL"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {23, "IQ4_XS"},
    {24, "I8"},      {25, "I16"},   {26, "I32"},    {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},
    {34, "TQ1_0"},   {35, "TQ2_0"}, {39, "MXFP4"},  {40, "NVFP4"}, {41, "Q1_0"}};

}  // namespace

const GgufType* FindGgufType(uint32_t id) {
  for (const GgufType& type : kGgufTypes) {
    if (type.id == id) return &type;
  }
  return nullptr;
}

const GgufType* FindGgufType(std::string_view name) {
  for (const GgufType& type : kGgufTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

std::string DescribeUnservedGgufType(uint32_t id) {
  std::string name = "of type " + std::to_string(id);
  for (const auto& [known_id, known_name] : kUnservedGgufTypes) {
    if (known_id == id) name = known_name;
  }
  std::string served;
  for (const GgufType& type : kGgufTypes) {
    served.append(served.empty() ? "" : ", ").append(type.name);
  }
  return "is " + name + ", which is not supported (supported: " + served + ")";
}

}  // namespace nibble
