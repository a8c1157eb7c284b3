# The wheel's paceline/_native: the program, the library, and the libraries that they need.
foreach(target paceline paceline_cli)
  # Unlike a RUNPATH, an RPATH also holds for the libraries' own libraries.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ${target} DESTINATION paceline/_native)
endforeach()
install(CODE [[set(program "$<TARGET_FILE:paceline_cli>")]])
install(SCRIPT cmake/bundle.cmake)
