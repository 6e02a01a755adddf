// The kernels for 64-bit Arm with the dot-product extension, which this file's flags turn on.
#include "kernels/cpu/simd/neon.h"
#include "kernels/cpu/simd/table.h"

constinit const nibble::cpu::KernelTable nibble::cpu::kNeonDotKernels = MakeTable("NEONDot");
