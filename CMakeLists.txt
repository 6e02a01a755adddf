cmake_minimum_required(VERSION 3.25)
project(nibble VERSION 0.1.0 LANGUAGES C CXX)

option(NIBBLE_CUDA "Compile the CUDA back end" OFF)
option(NIBBLE_TESTS "Compile the tests and benchmarks" OFF)
option(NIBBLE_SANITIZE "Compile with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(NIBBLE_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Targets.cmake)

add_subdirectory(kernels)
add_subdirectory(engine)
add_subdirectory(server)

if(NIBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
