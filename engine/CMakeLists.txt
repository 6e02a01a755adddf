find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

nibble_layer(engine kernels_layer nlohmann_json::nlohmann_json spdlog::spdlog)

nibble_library(engine_base FOLDERS base USES engine_layer)
nibble_library(engine_hub FOLDERS checkpoint/hub USES engine_base CURL::libcurl OpenSSL::Crypto)
nibble_library(engine_checkpoint FOLDERS checkpoint checkpoint/gguf USES engine_base)
nibble_library(engine_tokenizer FOLDERS text text/tokenizer
  USES engine_base PkgConfig::PCRE2 PkgConfig::UTF8PROC)
nibble_library(engine_chat FOLDERS text/chat text/jinja USES engine_base PkgConfig::UTF8PROC)
nibble_library(engine_grammar FOLDERS text/grammar USES engine_tokenizer)
nibble_library(engine_model FOLDERS model USES engine_checkpoint engine_tokenizer engine_chat)
nibble_library(engine_core FOLDERS . cache scheduler USES engine_base OpenSSL::Crypto)
nibble_library(engine_adapters FOLDERS adapters training USES engine_core engine_model)

nibble_library(backend_cpu FOLDERS backend/cpu backend/cpu/training USES engine_base kernels_cpu)
nibble_library(engine_backend FOLDERS backend USES backend_cpu)
if(NIBBLE_CUDA)
  nibble_library(backend_cuda FOLDERS backend/cuda backend/cuda/training
    USES engine_base kernels_cuda)
  target_link_libraries(engine_backend PRIVATE backend_cuda)
  target_compile_definitions(engine_backend PRIVATE NIBBLE_WITH_CUDA)
endif()

nibble_library(engine_quantize FOLDERS quantize evaluate
  USES engine_checkpoint engine_tokenizer engine_backend)
