find_package(GTest REQUIRED)
find_package(ZLIB REQUIRED)

nibble_layer(tests engine_layer)
nibble_library(test_support FOLDERS support
  USES tests_layer engine_base kernels_reference GTest::gmock ZLIB::ZLIB)

nibble_test(tokenizer engine_tokenizer)
nibble_test(chat engine_chat)
nibble_test(hub engine_hub)
nibble_test(checkpoint engine_model)
nibble_test(engine engine_core)
nibble_test(kernels kernels_reference kernels_cpu engine_checkpoint)
nibble_test(parity engine_model engine_core engine_backend)
if(NIBBLE_CUDA)
  nibble_test(cuda kernels_reference kernels_cuda)
endif()
