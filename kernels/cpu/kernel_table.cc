#include "kernels/cpu/kernel_table.h"

#include "kernels/cpu/simd/instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nibble::cpu {
namespace {

#if defined(__x86_64__)

struct CpuidLeaf {
  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

bool HasAvx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (CpuidLeaf(1).ecx & bit_F16C) != 0;
}

bool HasAvx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

// Linux lets a process use the matrix registers only once it has asked.
bool EnableAmx() {
  constexpr unsigned kTileAndInt8Bits = 3U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  return (CpuidLeaf(7).edx & kTileAndInt8Bits) == kTileAndInt8Bits &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<const KernelTable*> NativeKernels() {
  if (!HasAvx2()) return {};
  if (!HasAvx512()) return {&kAvx2Kernels};
  if (!EnableAmx()) return {&kAvx512Kernels, &kAvx2Kernels};
  return {&kAmxKernels, &kAvx512Kernels, &kAvx2Kernels};
}

#elif defined(__aarch64__)

std::vector<const KernelTable*> NativeKernels() {
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return {&kNeonKernels};
  return {&kNeonDotKernels, &kNeonKernels};
}

#else

std::vector<const KernelTable*> NativeKernels() { return {}; }

#endif

}  // namespace

std::vector<const KernelTable*> SupportedKernels() {
  std::vector<const KernelTable*> tables = NativeKernels();
  tables.push_back(&kPortableKernels);
  return tables;
}

}  // namespace nibble::cpu
