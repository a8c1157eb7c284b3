cmake_minimum_required(VERSION 3.22)
project(paceline VERSION 0.1.0 LANGUAGES C)

option(PACELINE_EXAMPLES "Build the example trainer, which needs OpenBLAS and zlib" ON)
option(PACELINE_TESTS "Build the tests, which need Check" OFF)
option(PACELINE_BENCH "Build the benchmarks' peer, which needs MPI" OFF)
option(PACELINE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(PACELINE_FUZZ "Instrument everything for libFuzzer, which needs clang" OFF)
option(PACELINE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_definitions(_GNU_SOURCE)
# Fusing a multiplication with an addition would make the bits depend on the processor.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wstrict-prototypes -Wformat=2 -Wvla
  -Wno-format-nonliteral -Wno-missing-field-initializers
  $<$<C_COMPILER_ID:GNU>:-Wno-format-truncation> $<$<BOOL:${PACELINE_WERROR}>:-Werror>)
if(PACELINE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(PACELINE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig)
pkg_search_module(MSGPACK IMPORTED_TARGET msgpack-c msgpack)
pkg_check_modules(XXHASH IMPORTED_TARGET libxxhash)
pkg_check_modules(ZMQ IMPORTED_TARGET libczmq libzmq)
pkg_check_modules(JANSSON IMPORTED_TARGET jansson)
pkg_check_modules(SQLITE IMPORTED_TARGET sqlite3)
pkg_check_modules(HTTP IMPORTED_TARGET libmicrohttpd)
find_path(UTLIST_INCLUDE_DIR utlist.h)
foreach(found MSGPACK_FOUND XXHASH_FOUND ZMQ_FOUND JANSSON_FOUND SQLITE_FOUND HTTP_FOUND
    UTLIST_INCLUDE_DIR)
  if(NOT ${found})
    message(FATAL_ERROR "A library that Paceline needs is missing. On Debian or Ubuntu, run:\n"
      "  apt-get install pkg-config libzmq3-dev libczmq-dev libmsgpack-dev libsqlite3-dev "
      "libjansson-dev libxxhash-dev libmicrohttpd-dev uthash-dev")
  endif()
endforeach()

# A static library of the named files of one folder.
function(paceline_part name folder)
  cmake_parse_arguments(PART "" "" "FILES;USES" ${ARGN})
  list(TRANSFORM PART_FILES PREPEND ${folder}/)
  list(TRANSFORM PART_FILES APPEND .c)
  add_library(${name} STATIC ${PART_FILES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${UTLIST_INCLUDE_DIR})
  target_link_libraries(${name} PUBLIC ${PART_USES})
endfunction()

# What may run in a user's process: no ZeroMQ, no exit, no output.
paceline_part(pace_common common
  FILES async buffer call channel clock codec control crew dtype error fingerprint fold groups kernels lineage
        machine map measures message optimizer outbox pages path pool record rows sampler saves schema snapshot spec
        status stripes text
  USES PkgConfig::MSGPACK PkgConfig::XXHASH m)
include(cmake/cuda.cmake)
paceline_part(pace_daemon common
  FILES address book contact curves door folder inflow json key lines lookup must net probe process
  USES pace_common PkgConfig::ZMQ PkgConfig::JANSSON Threads::Threads)
paceline_part(pace_worker worker
  FILES arrears contribution draft gpu loop loop_async loop_map loop_state parameters reduction solo standby state state_check
        sum_in_shared_memory sum_with_nccl uplink weights
  USES pace_common Threads::Threads)
paceline_part(pace_broker broker
  FILES activity agent attendance broker catch_up checks children chores collective crew crew_steps depot donor
        environment errands exchange exchange_inputs exchange_pump exchange_wire feed keeper links
        lobby log maps master store_guard node outputs pairs parting peers place post pulls readings relay
        report roster round saves sequencer server services shard shares steps stripe team threads
        traces transfer transfers waits world
  USES pace_daemon)
paceline_part(pace_database coord FILES annals database database_copy
  USES pace_daemon PkgConfig::SQLITE)
paceline_part(pace_dashboard dashboard FILES page prometheus views web
  USES pace_database PkgConfig::HTTP)
include(cmake/page.cmake)
paceline_part(pace_coord coord
  FILES admission adoption archive archiver balance base blame bottleneck catalog census change
        chronicle coord copies downloads drift faults goodput leavers maps members outcome overview patience placements planner publish
        ranks recovery rollback rounds routes
        schedule scribe server shards story streams volume
  USES pace_database pace_dashboard)
paceline_part(pace_checkpoint checkpoint FILES disk export manifest mark names save service share store
  USES pace_daemon)
# Some builds of xxHash can choose the processor's widest vectors. The checksums are the same.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XXHASH)
check_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h HAVE_XXH_DISPATCH)
unset(CMAKE_REQUIRED_LIBRARIES)
foreach(part pace_checkpoint pace_worker)
  target_compile_definitions(${part} PRIVATE $<$<BOOL:${HAVE_XXH_DISPATCH}>:HAVE_XXH_DISPATCH>)
endforeach()

function(paceline_kernels isa)
  add_library(kernels_${isa} OBJECT common/kernels_isa.c)
  target_include_directories(kernels_${isa} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(kernels_${isa} PRIVATE KERNEL_SET=kernels_${isa})
  target_compile_options(kernels_${isa} PRIVATE -O3 -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(pace_common PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

paceline_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  paceline_kernels(avx2 -mavx2 -mf16c)
  paceline_kernels(avx512 -mavx512f -mavx512bw -mavx512vl -mf16c -mprefer-vector-width=512)
endif()

add_library(paceline SHARED worker/group.c worker/group_calls.c worker/group_link.c
  worker/group_tasks.c worker/job.c worker/job_gpu.c worker/job_log.c worker/job_map.c
  worker/job_optimizer.c worker/job_segments.c worker/job_state.c worker/job_steps.c
  worker/schedules.c worker/sigterm.c worker/text_set.c)
target_link_libraries(paceline PRIVATE pace_worker pace_gpu)
target_link_options(paceline PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
target_include_directories(paceline INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/worker>)

paceline_part(pace_cli cli
  FILES access catalog chaos checkpoint client cluster describe display doctor download drain events export
        findings gpus logs options outlet perfetto report run stack status trace verify
  USES pace_broker pace_coord pace_checkpoint pace_gpu)
add_executable(paceline_cli cli/main.c)
target_link_libraries(paceline_cli PRIVATE pace_cli)
set_target_properties(paceline_cli PROPERTIES OUTPUT_NAME paceline)

if(SKBUILD)
  include(cmake/wheel.cmake)
  return()
endif()
include(GNUInstallDirs)
include(cmake/install.cmake)

if(PACELINE_EXAMPLES)
  add_subdirectory(examples)
endif()

add_subdirectory(bench)

if(PACELINE_TESTS)
  add_subdirectory(tests)
  add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
endif()
