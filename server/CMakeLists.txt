find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED)
find_package(SQLite3 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

nibble_layer(server engine_layer)

nibble_library(server_metrics FOLDERS metrics USES server_layer PkgConfig::PROMETHEUS)
nibble_library(server_service FOLDERS service
  USES server_metrics engine_adapters engine_grammar OpenSSL::Crypto)
nibble_library(server_tuning FOLDERS tuning USES server_service SQLite::SQLite3)
# Beast is slow to compile, so it has a library of its own that the routes do not depend on.
nibble_library(server_wire FOLDERS http/wire
  USES server_layer engine_base Boost::headers OpenSSL::SSL Threads::Threads)
set_target_properties(server_wire PROPERTIES UNITY_BUILD ON)
nibble_library(server_http FOLDERS http http/blocks http/tuning
  USES server_service server_tuning server_wire PkgConfig::UTF8PROC)
nibble_embed(server_http http/assets)

add_subdirectory(grpc)
add_subdirectory(bench)
add_subdirectory(cli)
