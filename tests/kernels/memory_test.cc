#include "kernels/cpu/memory.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace nibble::test {
namespace {

TEST(Memory, BecomesResidentWhenAskedAndStaysZero) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  const size_t size = (size_t{5} << 20) + page_bytes;
  const cpu::MappedArray<std::byte> memory = cpu::MapBytes(size);
  const auto resident_bytes = [&] {
    std::vector<unsigned char> pages(size / page_bytes);
    EXPECT_EQ(mincore(memory.get(), size, pages.data()), 0);
    return std::ranges::count_if(pages, [](int page) { return (page & 1) != 0; }) * page_bytes;
  };
  EXPECT_EQ(resident_bytes(), 0U);
  cpu::ThreadPool pool(2);
  cpu::MakeResident(pool, {memory.get(), size});
  EXPECT_EQ(resident_bytes(), size);
  EXPECT_EQ(std::count(memory.get(), memory.get() + size, std::byte{0}), size);
}

}  // namespace
}  // namespace nibble::test
