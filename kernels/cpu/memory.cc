#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <new>

namespace nibble::cpu {

void Unmapper::operator()(void* /*array*/) const { munmap(base, size_bytes); }

MappedArray<std::byte> MapBytes(size_t size_bytes) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const size_t mapped_bytes = size_bytes + kHugePageBytes;
  void* base = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  void* aligned = base;
  size_t space = mapped_bytes;
  std::align(kHugePageBytes, size_bytes, aligned, space);
  madvise(aligned, size_bytes, MADV_HUGEPAGE);  // Only advice: small pages serve too.
  return {static_cast<std::byte*>(aligned), Unmapper{base, mapped_bytes}};
}

}  // namespace nibble::cpu
