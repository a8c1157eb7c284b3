pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

paceline_part(test_support support FILES memory_disk
  USES pace_worker pace_broker pace_coord pace_checkpoint)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.c)
add_executable(unit-tests ${unit_sources})
target_link_libraries(unit-tests PRIVATE paceline test_support PkgConfig::CHECK)

add_executable(simulator sim/faults.c sim/hosts.c sim/ledger.c sim/main.c sim/queue.c
  sim/reference.c sim/services.c sim/trainer.c)
target_link_libraries(simulator PRIVATE test_support)
target_compile_options(simulator PRIVATE -O3)

foreach(program counter growing slots summer)
  add_executable(test-${program} programs/${program}.c programs/script.c)
  target_link_libraries(test-${program} PRIVATE paceline m)
  # Their own arithmetic is not under test, and sanitizers would triple the run time.
  target_compile_options(test-${program} PRIVATE -O3 -fno-sanitize=all)
endforeach()

# The paceline program, with some of its own calls passing through tripwires.
add_executable(test-paceline ../cli/main.c programs/faulty_disk.c programs/tripwires.c
  programs/script.c)
target_link_libraries(test-paceline PRIVATE pace_cli)
target_link_options(test-paceline PRIVATE
  LINKER:--wrap=net_send,--wrap=net_receive,--wrap=disk_real,--wrap=fsync,--wrap=node_main)
