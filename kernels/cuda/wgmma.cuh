// Hopper's asynchronous warpgroup matrix product. Needs the sm_90a target.
//
// Warp w of the warpgroup holds rows 16w to 16w + 15 of A and of the sums, each in the fragment
// layout of mma.sync: d[4j] to d[4j + 3] is the tile of columns 8j to 8j + 7.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

// Describes an operand in shared memory that lies in 128-byte lines, swizzled in groups of 8 lines
// that are aligned to 1,024 bytes. Adding n to it moves its start by 16n bytes.
__device__ inline uint64_t SwizzledOperand(uint32_t address, uint32_t leading_bytes = 16,
                                           uint32_t stride_bytes = 1024) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return ((address & 0x3FFFF) >> 4) | (leading_bytes >> 4 << 16) |
         (uint64_t{stride_bytes >> 4} << 32) | kSwizzle128;
}

// Comes between writing registers and the first product that reads them.
__device__ inline void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A warpgroup gives up all but kCount registers a thread, for others of its block to take.
template <int kCount>
__device__ inline void KeepRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving uses of registers across a fence or a wait.
template <int kCount>
__device__ inline void PinRegisters(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// The instruction names each register of the sums, so each width is spelled out by these macros.
// clang-format off
#define NIBBLE_REGS_4 "%0,%1,%2,%3"
#define NIBBLE_REGS_8 NIBBLE_REGS_4 ",%4,%5,%6,%7"
#define NIBBLE_REGS_16 NIBBLE_REGS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NIBBLE_REGS_32 NIBBLE_REGS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30," \
  "%31"
#define NIBBLE_REGS_64 NIBBLE_REGS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46," \
  "%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62," \
  "%63"
#define NIBBLE_REGS_128 NIBBLE_REGS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78," \
  "%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94," \
  "%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110," \
  "%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126," \
  "%127"
#define NIBBLE_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NIBBLE_SUMS_8(i) NIBBLE_SUMS_4(i), NIBBLE_SUMS_4(i + 4)
#define NIBBLE_SUMS_16(i) NIBBLE_SUMS_8(i), NIBBLE_SUMS_8(i + 8)
#define NIBBLE_SUMS_32(i) NIBBLE_SUMS_16(i), NIBBLE_SUMS_16(i + 16)
#define NIBBLE_SUMS_64(i) NIBBLE_SUMS_32(i), NIBBLE_SUMS_32(i + 32)
#define NIBBLE_SUMS_128(i) NIBBLE_SUMS_64(i), NIBBLE_SUMS_64(i + 64)

#define NIBBLE_WGMMA(n, count, type, operands, accumulate, tail, ...)                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulate ", 0;"                               \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
               " {" NIBBLE_REGS_##count "}, " operands ", p, 1, 1, " tail "; }"                  \
               : NIBBLE_SUMS_##count(0) : __VA_ARGS__)
#define NIBBLE_WGMMA_TYPED(n, count, ...)                                                        \
  if constexpr (kSums == count && kIsHalf<T>) NIBBLE_WGMMA(n, count, "f16", __VA_ARGS__);        \
  if constexpr (kSums == count && !kIsHalf<T>) NIBBLE_WGMMA(n, count, "bf16", __VA_ARGS__);
#define NIBBLE_WGMMA_RS(n, count, operands, accumulate_operand, transpose_operand)               \
  NIBBLE_WGMMA_TYPED(n, count, operands, accumulate_operand, transpose_operand, "r"(a[0]),       \
                     "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}),              \
                     "n"(int{kTransposeB}))
#define NIBBLE_WGMMA_SS(n, count, operands, accumulate_operand)                                  \
  NIBBLE_WGMMA_TYPED(n, count, operands, accumulate_operand, "0, 0", "l"(a), "l"(b),             \
                     "r"(int{accumulate}))

// d[64][2 kSums] (+)= a[64][16] * b, with a in registers. Unless kTransposeB, each column of b is
// contiguous.
template <typename T, bool kTransposeB = false, int kSums>
__device__ inline void Wgmma(float (&d)[kSums], const uint32_t (&a)[4], uint64_t b,
                             bool accumulate = true) {
  static_assert(kSums >= 4 && kSums <= 128 && (kSums & (kSums - 1)) == 0);
  NIBBLE_WGMMA_RS(8, 4, "{%4,%5,%6,%7}, %8", "%9", "%10")
  NIBBLE_WGMMA_RS(16, 8, "{%8,%9,%10,%11}, %12", "%13", "%14")
  NIBBLE_WGMMA_RS(32, 16, "{%16,%17,%18,%19}, %20", "%21", "%22")
  NIBBLE_WGMMA_RS(64, 32, "{%32,%33,%34,%35}, %36", "%37", "%38")
  NIBBLE_WGMMA_RS(128, 64, "{%64,%65,%66,%67}, %68", "%69", "%70")
  NIBBLE_WGMMA_RS(256, 128, "{%128,%129,%130,%131}, %132", "%133", "%134")
}

// The same with a in shared memory.
template <typename T, int kSums>
__device__ inline void Wgmma(float (&d)[kSums], uint64_t a, uint64_t b, bool accumulate = true) {
  static_assert(kSums == 32 || kSums == 64);
  NIBBLE_WGMMA_SS(64, 32, "%32, %33", "%34")
  NIBBLE_WGMMA_SS(128, 64, "%64, %65", "%66")
}
// clang-format on

}  // namespace nibble::cuda
