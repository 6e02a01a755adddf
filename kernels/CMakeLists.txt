nibble_layer(kernels Threads::Threads)

nibble_library(kernels_reference FOLDERS reference USES kernels_layer)
add_subdirectory(cpu)
if(NIBBLE_CUDA)
  nibble_library(kernels_cuda FOLDERS cuda cuda/linear cuda/attention
    USES kernels_layer CUDA::cudart_static)
endif()
