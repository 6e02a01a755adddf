// The kernels for any 64-bit Arm CPU.
#include "kernels/cpu/simd/neon.h"
#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kNeonKernels = MakeTable("NEON");
