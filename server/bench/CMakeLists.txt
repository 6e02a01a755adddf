find_package(CURL REQUIRED)

nibble_library(server_bench FOLDERS . USES server_layer engine_base)
target_link_libraries(server_bench PRIVATE CURL::libcurl server_proto)
# One unit for nlohmann's header and one for gRPC's, which take most of the time.
set_target_properties(server_bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(grpc_client.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
