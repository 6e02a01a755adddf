find_package(GTest REQUIRED)
find_package(ZLIB REQUIRED)

nibble_layer(tests engine_layer)
nibble_library(test_support FOLDERS support
  USES tests_layer engine_base kernels_reference GTest::gmock ZLIB::ZLIB)

add_custom_target(test_programs)
nibble_test(tokenizer engine_tokenizer)
nibble_test(chat engine_chat)
nibble_test(checkpoint engine_model)
nibble_test(engine engine_core)
nibble_test(kernels backend_cpu engine_checkpoint)
if(TARGET kernels_avx2)
  # A function that this object shared could be linked into code that runs on any CPU.
  add_test(NAME avx2_code_is_private COMMAND ${CMAKE_NM} $<TARGET_OBJECTS:kernels_avx2>)
  set_tests_properties(avx2_code_is_private PROPERTIES FAIL_REGULAR_EXPRESSION " [TW] ")
endif()
nibble_test(parity engine_model engine_core engine_backend)
nibble_test(service server_http)
nibble_test(load server_bench)
if(NIBBLE_CUDA)
  nibble_test(cuda kernels_reference kernels_cuda)
endif()

# Small programs through which the Python tests reach a library.
add_executable(config_driver drivers/config_driver.cc)
target_link_libraries(config_driver PRIVATE engine_model)
add_executable(tokenizer_driver drivers/tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE engine_tokenizer)
add_executable(hub_driver drivers/hub_driver.cc)
target_link_libraries(hub_driver PRIVATE engine_hub)
add_executable(chat_driver drivers/chat_driver.cc)
target_link_libraries(chat_driver PRIVATE engine_chat)
