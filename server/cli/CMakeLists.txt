find_package(CLI11 REQUIRED)
pkg_check_modules(TOMLPLUSPLUS REQUIRED IMPORTED_TARGET tomlplusplus)

nibble_sources(sources .)
add_executable(nibble ${sources})
# CLI11 is slow to compile, and nearly every file here includes it.
set_target_properties(nibble PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
nibble_version(nibble)
target_link_libraries(nibble PRIVATE
  server_http server_grpc server_bench engine_hub engine_model engine_backend engine_quantize
  CLI11::CLI11 PkgConfig::TOMLPLUSPLUS)
