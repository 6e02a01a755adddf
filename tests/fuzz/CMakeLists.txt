# The fuzzer alone. An ordinary build of the tests has the same targets in `fuzz_replay`.
if(NOT TARGET tests_layer)
  nibble_layer(tests engine_layer)
endif()

# The server's parsers come as files, since their libraries would double the time to build.
set(server ${PROJECT_SOURCE_DIR}/server)
add_executable(fuzzer fuzzer.cc targets.cc ${server}/http/tuning/multipart.cc
  ${server}/service/call_parser.cc ${server}/service/random_id.cc
  ${server}/service/reasoning_parser.cc)
target_link_libraries(fuzzer PRIVATE tests_layer server_layer engine_adapters engine_grammar)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
