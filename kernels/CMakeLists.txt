nibble_layer(kernels Threads::Threads)

nibble_library(kernels_reference FOLDERS reference USES kernels_layer)
add_subdirectory(cpu)
if(NIBBLE_CUDA)
  nibble_library(kernels_cuda FOLDERS cuda cuda/linear cuda/attention cuda/training
    USES kernels_layer CUDA::cudart_static ${CMAKE_DL_LIBS})
  string(REGEX MATCH 90a hopper "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(kernels_cuda PUBLIC NIBBLE_HOPPER_KERNELS=$<BOOL:${hopper}>)
endif()
