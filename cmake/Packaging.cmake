# What `cmake --install` copies, and how CPack makes a .deb and a tarball of it.

set(deploy ${PROJECT_SOURCE_DIR}/deploy)
install(TARGETS nibble DESTINATION bin)
install(DIRECTORY proto/nibble DESTINATION share/nibble/proto)
install(FILES ${deploy}/systemd/nibble.toml DESTINATION share/nibble)
install(FILES ${deploy}/systemd/nibble.service DESTINATION lib/systemd/system)
install(FILES ${deploy}/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME nibble.conf)
install(FILES README.md DESTINATION share/doc/nibble)
install(DIRECTORY docs DESTINATION share/doc/nibble)
# Only the .deb writes to /etc, since only dpkg knows to keep an edited file.
install(FILES ${deploy}/systemd/nibble.toml DESTINATION /etc/nibble COMPONENT etc EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/PackageKind.cmake)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_VERSION ${PROJECT_VERSION})
set(CPACK_PACKAGE_CONTACT "The nibble maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "server of open language models, from 4-bit weights")
set(CPACK_PACKAGE_DESCRIPTION
  "nibble serves language models on a CPU or an NVIDIA GPU, over OpenAI's HTTP
API and gRPC, and fine-tunes them while it serves.")
set(CPACK_STRIP_FILES ON)

if(NIBBLE_CUDA)
  string(APPEND CPACK_PACKAGE_VERSION +cuda${CUDAToolkit_VERSION_MAJOR})
  # Training opens cuBLAS; serving needs only the driver.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
endif()
set(CPACK_PACKAGE_FILE_NAME nibble-${CPACK_PACKAGE_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, systemd-standalone-sysusers | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${deploy}/debian/*)

include(CPack)
