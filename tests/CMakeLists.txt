pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

paceline_part(test_support FOLDERS support
  USES pace_worker pace_broker pace_coord pace_checkpoint)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.c)
add_executable(unit-tests ${unit_sources})
target_link_libraries(unit-tests PRIVATE paceline test_support PkgConfig::CHECK)
target_compile_definitions(unit-tests PRIVATE
  JSON_KEYS_FILE="${CMAKE_CURRENT_SOURCE_DIR}/unit/json_keys.txt")

add_executable(simulator sim/faults.c sim/gpus.c sim/hosts.c sim/ledger.c sim/main.c
  sim/network.c sim/place.c sim/positions.c sim/queue.c sim/reference.c sim/rounds.c sim/servers.c
  sim/services.c sim/sharing.c sim/stream.c sim/timeline.c sim/trainer.c
  sim/scenarios/database.c sim/scenarios/leaving.c sim/scenarios/links.c sim/scenarios/nccl.c
  sim/scenarios/ranks.c sim/scenarios/replicas.c sim/scenarios/servers.c sim/scenarios/sharing.c
  sim/scenarios/place.c sim/scenarios/silence.c sim/scenarios/starts.c sim/scenarios/storage.c)
add_library(sim_carrier OBJECT sim/carrier.c)
target_link_libraries(sim_carrier PRIVATE test_support)
target_link_libraries(simulator PRIVATE test_support sim_carrier)
target_link_options(simulator PRIVATE LINKER:--wrap=message_encode,--wrap=message_decode)
target_compile_options(simulator PRIVATE -O3)

foreach(program counter described growing merged ranks served sharded slots tables ticker)
  add_executable(test-${program} programs/${program}.c programs/script.c)
  target_link_libraries(test-${program} PRIVATE paceline m)
  # Their own arithmetic is not under test, and sanitizers would triple the run time.
  target_compile_options(test-${program} PRIVATE -O3 -fno-sanitize=all)
endforeach()

if(WITH_CUDA)
  add_subdirectory(gpu_double)
  add_subdirectory(example_on_host)
endif()

add_library(test_mirror STATIC programs/mirror.c)
target_link_libraries(test_mirror PUBLIC paceline pace_gpu)
target_compile_definitions(test_mirror PRIVATE $<$<BOOL:${WITH_CUDA}>:WITH_CUDA>)
target_link_libraries(test-counter PRIVATE test_mirror)
target_link_libraries(test-served PRIVATE test_mirror)
target_link_libraries(test-tables PRIVATE test_mirror)
target_link_libraries(test-ranks PRIVATE test_mirror Threads::Threads)
add_executable(test-gpu-bits programs/gpu_bits.c programs/script.c)
target_link_libraries(test-gpu-bits PRIVATE test_mirror)

# The paceline program, with some of its own calls passing through tripwires.
add_executable(test-paceline ../cli/main.c programs/faulty_disk.c programs/tripwires.c
  programs/script.c)
target_link_libraries(test-paceline PRIVATE pace_cli)
target_link_options(test-paceline PRIVATE
  LINKER:--wrap=net_send,--wrap=net_send_message,--wrap=net_receive
  LINKER:--wrap=disk_real,--wrap=fsync,--wrap=node_main)
