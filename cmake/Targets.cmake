# How libraries and tests are declared.

# A layer is a top-level folder. Its target exposes an include directory that holds that folder
# alone, so an include that points the wrong way (kernels -> engine -> server) does not compile.
function(nibble_layer folder)
  set(root ${PROJECT_BINARY_DIR}/include/${folder}_layer)
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${root}/${folder} SYMBOLIC)
  add_library(${folder}_layer INTERFACE)
  target_include_directories(${folder}_layer INTERFACE ${root})
  target_link_libraries(${folder}_layer INTERFACE ${ARGN})
endfunction()

# Sets `out` to the sources and headers that lie directly in the given folders.
function(nibble_sources out)
  set(patterns "")
  foreach(folder ${ARGN})
    list(APPEND patterns ${folder}/*.h ${folder}/*.cc ${folder}/*.cu)
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  set(${out} ${sources} PARENT_SCOPE)
  # Kernels compile apart, and so in parallel, even where CMake could make a unity build of them.
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set_property(SOURCE ${sources} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# nibble_library(name FOLDERS folder... [USES target...])
function(nibble_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;USES")
  nibble_sources(sources ${arg_FOLDERS})
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${arg_USES})
endfunction()

# nibble_embed(target folder): lets the target include "embedded_files.inc", which has a
# `{"name", "text"},` for each text file of the folder, with @PROJECT_VERSION@ filled in.
function(nibble_embed target folder)
  file(GLOB paths CONFIGURE_DEPENDS ${folder}/[!.]*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(entries "")
  foreach(path ${paths})
    cmake_path(GET path FILENAME name)
    file(READ ${path} text)
    string(REPLACE "@PROJECT_VERSION@" ${PROJECT_VERSION} text "${text}")
    string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  set(out ${CMAKE_CURRENT_BINARY_DIR}/${target}_embedded)
  file(WRITE ${out}/next "${entries}")
  file(COPY_FILE ${out}/next ${out}/embedded_files.inc ONLY_IF_DIFFERENT)
  target_include_directories(${target} PRIVATE ${out})
endfunction()

# nibble_version(target): gives the target VersionLine(), in a source that compiles apart, so that a
# new commit costs one tiny file and a link.
function(nibble_version target)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/version.cc)
  set(backends cpu)
  if(NIBBLE_CUDA)
    string(APPEND backends ", cuda")
  endif()
  set(write ${CMAKE_COMMAND} -DOUTPUT=${source} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
    -DVERSION=${PROJECT_VERSION} -DBACKENDS=${backends}
    -P ${PROJECT_SOURCE_DIR}/cmake/WriteVersion.cmake)
  execute_process(COMMAND ${write} COMMAND_ERROR_IS_FATAL ANY)  # For tools that build nothing.
  add_custom_target(${target}_version COMMAND ${write} BYPRODUCTS ${source}
    COMMENT "Checking the commit" VERBATIM)
  add_dependencies(${target} ${target}_version)
  target_sources(${target} PRIVATE ${source})
  set_property(SOURCE ${source} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# nibble_test(folder target...): one GoogleTest program, `<folder>_tests`, from tests/<folder>.
function(nibble_test folder)
  nibble_sources(sources ${folder})
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE test_support GTest::gmock_main ${ARGN})
  add_dependencies(test_programs ${folder}_tests)
  add_test(NAME ${folder} COMMAND ${folder}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
