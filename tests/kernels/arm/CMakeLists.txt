# The tests of the CPU kernels alone, for `./run arm` to cross-compile. They need no library that
# would have to be installed for another architecture: GoogleTest is compiled from its sources.
cmake_minimum_required(VERSION 3.25)
project(nibble_arm LANGUAGES CXX)

cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
include(${PROJECT_SOURCE_DIR}/cmake/Toolchain.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Targets.cmake)
add_subdirectory(${PROJECT_SOURCE_DIR}/kernels kernels)
target_compile_options(kernels_portable PRIVATE -O0)  # Linked, but not run.

set(gtest /usr/src/googletest/googletest CACHE PATH "GoogleTest's sources")
add_library(gtest STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
target_compile_options(gtest PRIVATE -O0)

add_executable(arm_tests ../attention_test.cc ../backward_test.cc ../cross_entropy_test.cc
  ../elementwise_test.cc ../linear_test.cc ../optimizers_test.cc ../sampler_test.cc
  ../../support/compare.cc ../../support/optimizer_cases.cc ../../support/random.cc
  ../../support/weights.cc)
target_include_directories(arm_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(arm_tests PRIVATE -Og)
target_link_libraries(arm_tests PRIVATE gtest kernels_cpu kernels_reference)
