// Large arrays straight from the operating system.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "kernels/cpu/thread_pool.h"

namespace nibble::cpu {

struct Unmapper {
  void* base = nullptr;
  size_t size_bytes = 0;

  void operator()(void* /*array*/) const;
};

template <typename T>
using MappedArray = std::unique_ptr<T[], Unmapper>;

// Zeroed memory that becomes resident only as it is touched, in huge pages where the system
// allows. Throws std::bad_alloc.
MappedArray<std::byte> MapBytes(size_t size_bytes);

// Touches memory from MapBytes that is still all zeros, so that no later use waits for the system.
void MakeResident(ThreadPool& pool, std::span<std::byte> zeros);

template <typename T>
MappedArray<T> MapArray(size_t count) {
  MappedArray<std::byte> bytes = MapBytes(count * sizeof(T));
  const Unmapper unmapper = bytes.get_deleter();
  return {reinterpret_cast<T*>(bytes.release()), unmapper};
}

}  // namespace nibble::cpu
