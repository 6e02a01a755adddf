nibble_layer(bench tests_layer)

# nibble_benchmark(name target...): the program `bench_<name>`, from <name>.cc.
function(nibble_benchmark name)
  add_executable(bench_${name} ${name}.cc)
  target_link_libraries(bench_${name} PRIVATE bench_layer test_support kernels_reference ${ARGN})
endfunction()

nibble_benchmark(cpu_kernels backend_cpu)
nibble_benchmark(cpu_model backend_cpu engine_model)
nibble_benchmark(cpu_training backend_cpu engine_model)
nibble_benchmark(masks engine_grammar)
if(NIBBLE_CUDA)
  nibble_benchmark(cuda_attention kernels_cuda)
  nibble_benchmark(cuda_linear kernels_cuda)
  nibble_benchmark(cuda_training kernels_cuda)
endif()
