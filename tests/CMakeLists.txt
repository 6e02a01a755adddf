find_package(GTest REQUIRED)
find_package(ZLIB REQUIRED)

nibble_layer(tests engine_layer)
nibble_library(test_support FOLDERS support
  USES tests_layer engine_base kernels_reference GTest::gmock ZLIB::ZLIB)

add_custom_target(test_programs)
nibble_test(tokenizer engine_tokenizer)
nibble_test(chat engine_chat)
nibble_test(checkpoint engine_model)
nibble_test(engine engine_adapters)
nibble_test(kernels backend_cpu engine_checkpoint)
foreach(set avx2 avx512 neon_dot)
  if(TARGET kernels_${set})
    # A function that this object shared could be linked into code that runs on any CPU.
    add_test(NAME ${set}_code_is_private COMMAND ${CMAKE_NM} $<TARGET_OBJECTS:kernels_${set}>)
    set_tests_properties(${set}_code_is_private PROPERTIES FAIL_REGULAR_EXPRESSION " [TW] ")
  endif()
endforeach()
nibble_test(parity engine_adapters engine_backend engine_quantize)
nibble_test(service server_http)
nibble_test(load server_bench)
if(NIBBLE_CUDA)
  nibble_test(cuda kernels_reference kernels_cuda engine_checkpoint)
  target_sources(cuda_tests PRIVATE kernels/golden.cc)
endif()

# Small programs through which the Python tests reach a library.
add_executable(config_driver drivers/config_driver.cc)
target_link_libraries(config_driver PRIVATE engine_model)
add_executable(tokenizer_driver drivers/tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE engine_model)
add_executable(model_driver drivers/model_driver.cc)
target_link_libraries(model_driver PRIVATE engine_model kernels_reference)
add_executable(hub_driver drivers/hub_driver.cc)
target_link_libraries(hub_driver PRIVATE engine_hub)
add_executable(chat_driver drivers/chat_driver.cc)
target_link_libraries(chat_driver PRIVATE engine_chat)
add_executable(scripted_server drivers/scripted_server.cc
  ../server/cli/lifetime.cc ../server/cli/stop_signal.cc)
target_link_libraries(scripted_server PRIVATE server_http server_grpc kernels_reference)
add_executable(grammar_driver drivers/grammar_driver.cc)
target_link_libraries(grammar_driver PRIVATE engine_grammar)
add_executable(dataset_driver drivers/dataset_driver.cc)
target_link_libraries(dataset_driver PRIVATE engine_adapters)
add_executable(fuzz_replay fuzz/replay.cc fuzz/targets.cc)
target_link_libraries(fuzz_replay PRIVATE tests_layer server_http)

# These spend their time in the libraries, and optimizing them would double their compilation.
foreach(program chat_tests checkpoint_tests engine_tests fuzz_replay load_tests parity_tests
    service_tests)
  target_compile_options(${program} PRIVATE -O0)
endforeach()
