// One table for each instruction set. Its file defines a few primitives (see portable.cc), then
// includes table.h, which builds every kernel from them.
//
// The linker keeps just one copy of an inline function, and might keep the one that uses
// instructions which this CPU lacks. So all code in this folder has internal linkage, and code that
// is compiled with extra flags calls no inline function from elsewhere, std::min included.
#pragma once

#include "kernels/cpu/kernel_table.h"

namespace nibble::cpu {

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kAmxKernels;
extern const KernelTable kNeonKernels;
extern const KernelTable kNeonDotKernels;

}  // namespace nibble::cpu
