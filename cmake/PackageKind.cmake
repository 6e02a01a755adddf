# Read by CPack before each kind of package.

if(CPACK_GENERATOR STREQUAL "DEB")
  # The entries are: build folder, project, component, destination.
  list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 build_folder)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${build_folder} nibble etc /)
  set(CPACK_SET_DESTDIR ON)
  set(CPACK_INSTALL_PREFIX /usr)
endif()
