pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.c)
add_executable(unit-tests ${unit_sources})
target_link_libraries(unit-tests PRIVATE paceline pace_worker pace_broker pace_coord pace_checkpoint
  PkgConfig::CHECK)

foreach(program counter growing summer)
  add_executable(test-${program} programs/${program}.c programs/script.c)
  target_link_libraries(test-${program} PRIVATE paceline m)
endforeach()
