// What a multi-threaded kernel runs on.
#pragma once

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/thread_pool.h"

namespace nibble::cpu {

struct Context {
  const KernelTable& kernels;
  ThreadPool& pool;
};

template <typename T>
constexpr T DivideUp(T count, T unit) {
  return (count + unit - 1) / unit;
}

}  // namespace nibble::cpu
