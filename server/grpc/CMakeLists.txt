find_package(Protobuf REQUIRED)
find_package(gRPC REQUIRED CONFIG)

# gRPC implements the health service but does not describe it to reflection, so its messages are
# compiled in beside ours.
set(out ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(api ${PROJECT_SOURCE_DIR}/proto/nibble/v1/inference.proto)
set(health ${PROJECT_SOURCE_DIR}/proto/grpc/health/v1/health.proto)
set(generated
  ${out}/nibble/v1/inference.pb.cc
  ${out}/nibble/v1/inference.grpc.pb.cc
  ${out}/grpc/health/v1/health.pb.cc)
file(MAKE_DIRECTORY ${out})
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=${out} --grpc_out=${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${api}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=${out} ${health}
  DEPENDS ${api} ${health}
  VERBATIM)

add_library(server_proto STATIC ${generated})
set_target_properties(server_proto PROPERTIES UNITY_BUILD OFF)  # protoc repeats static names.
target_include_directories(server_proto SYSTEM PUBLIC ${out})
target_link_libraries(server_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

nibble_library(server_grpc FOLDERS . USES server_service)
target_link_libraries(server_grpc PRIVATE server_proto gRPC::grpc++_reflection)
# gRPC's headers take most of the time of each file that includes them.
set_target_properties(server_grpc PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
