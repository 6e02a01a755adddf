nibble_library(kernels_cpu FOLDERS . USES kernels_layer)

# Each instruction set compiles the same kernels once, in a file of its own with its own flags.
# Their register tiles exist only after unrolling, so they are optimized in every kind of build.
function(nibble_instruction_set name)
  add_library(kernels_${name} OBJECT simd/${name}.cc)
  set_target_properties(kernels_${name} PROPERTIES UNITY_BUILD OFF)
  target_compile_options(kernels_${name} PRIVATE -O2 ${ARGN})
  if(NIBBLE_SANITIZE)
    # Bounds and arithmetic stay checked. These checks would keep every tile in memory, and take
    # long to compile.
    target_compile_options(kernels_${name} PRIVATE -fno-sanitize-address-use-after-scope
      -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr)
  endif()
  target_link_libraries(kernels_${name} PRIVATE kernels_layer)
  target_sources(kernels_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

nibble_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  nibble_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # Sanitized kernels are slow to compile, and the other sets check the code that all share.
  nibble_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
    -mprfchw $<$<BOOL:${NIBBLE_SANITIZE}>:-fno-sanitize=all>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  nibble_instruction_set(neon)
  nibble_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()
