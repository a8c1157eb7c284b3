# What C users get: the program, the library, its header, and the files by which builds find them.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/paceline)
set_target_properties(paceline PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
  PUBLIC_HEADER worker/paceline.h)
install(TARGETS paceline EXPORT paceline INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS paceline_cli)
install(EXPORT paceline NAMESPACE paceline:: FILE paceline-config.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(paceline-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/paceline-config-version.cmake DESTINATION ${package_folder})

# Relative, since `cmake --install --prefix` chooses the place only later.
file(RELATIVE_PATH includes_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/paceline.pc.in paceline.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/paceline.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
