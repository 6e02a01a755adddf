# A script, run at every build: writes the definition of VersionLine() to OUTPUT, from VERSION,
# BACKENDS and the commit of SOURCE_DIR. The file is touched only if that changes it.
cmake_minimum_required(VERSION 3.25)

if(NOT "$ENV{NIBBLE_COMMIT}" STREQUAL "")
  set(commit $ENV{NIBBLE_COMMIT})
elseif(EXISTS ${SOURCE_DIR}/.git)  # Asked alone, git would also find a repository further up.
  set(git git -C ${SOURCE_DIR} --no-optional-locks)
  execute_process(COMMAND ${git} rev-parse HEAD OUTPUT_VARIABLE commit ERROR_QUIET)
  execute_process(COMMAND ${git} status --porcelain --untracked-files=no
    OUTPUT_VARIABLE changes ERROR_QUIET)
else()
  # `git archive` fills this in.
  file(READ ${SOURCE_DIR}/cmake/archived_commit commit)
endif()

set(line "nibble ${VERSION} (${BACKENDS})")
if("${commit}" MATCHES "^([0-9a-f]+)\n?$")
  string(SUBSTRING ${CMAKE_MATCH_1} 0 10 commit)
  string(APPEND line ", commit ${commit}")
  if(NOT "${changes}" STREQUAL "")
    string(APPEND line -dirty)
  endif()
endif()

file(CONFIGURE OUTPUT ${OUTPUT} CONTENT [[
#include "server/cli/version.h"

const char* nibble::VersionLine() { return "${line}"; }
]])
