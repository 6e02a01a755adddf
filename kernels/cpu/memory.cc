#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "kernels/cpu/context.h"

namespace nibble::cpu {
namespace {

constexpr size_t kSmallPageBytes = 4096;
constexpr size_t kHugePageBytes = size_t{2} << 20;

}  // namespace

void Unmapper::operator()(void* /*array*/) const { munmap(base, size_bytes); }

MappedArray<std::byte> MapBytes(size_t size_bytes) {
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

void MakeResident(ThreadPool& pool, std::span<std::byte> zeros) {
  const int num_pieces = static_cast<int>(DivideUp(zeros.size(), kHugePageBytes));
  pool.ForEach(num_pieces, [&](int piece, int /*thread*/) {
    const size_t begin = piece * kHugePageBytes;
    const size_t end = std::min(begin + kHugePageBytes, zeros.size());
    for (size_t at = begin; at < end; at += kSmallPageBytes) zeros[at] = std::byte{0};
  });
}

}  // namespace nibble::cpu
