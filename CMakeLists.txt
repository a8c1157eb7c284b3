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
# Assertions name their file, and should not name the folder that it was built in.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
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
pkg_check_modules(S3 IMPORTED_TARGET libcurl expat gnutls)
find_path(UTLIST_INCLUDE_DIR utlist.h)
foreach(found MSGPACK_FOUND XXHASH_FOUND ZMQ_FOUND JANSSON_FOUND SQLITE_FOUND HTTP_FOUND
    S3_FOUND UTLIST_INCLUDE_DIR)
  if(NOT ${found})
    message(FATAL_ERROR "A library that Paceline needs is missing. On Debian or Ubuntu, run:\n"
      "  apt-get install pkg-config libzmq3-dev libczmq-dev libmsgpack-dev libsqlite3-dev "
      "libjansson-dev libxxhash-dev libmicrohttpd-dev libcurl4-gnutls-dev libgnutls28-dev "
      "libexpat1-dev uthash-dev")
  endif()
endforeach()

# A static library of all C files in some FOLDERS, but for EXCEPT, and of further FILES.
function(paceline_part name)
  cmake_parse_arguments(PART "" "" "FOLDERS;EXCEPT;FILES;USES" ${ARGN})
  list(TRANSFORM PART_FOLDERS APPEND /*.c)
  if(PART_FOLDERS)
    file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${PART_FOLDERS})
    list(REMOVE_ITEM sources "" ${PART_EXCEPT})
  endif()
  add_library(${name} STATIC ${sources} ${PART_FILES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${UTLIST_INCLUDE_DIR})
  target_link_libraries(${name} PUBLIC ${PART_USES})
endfunction()

# These abort without memory, print or start processes, which libpaceline must never do.
set(only_for_daemons common/util/assert.c common/util/json.c common/util/xalloc.c common/util/string_list.c
  common/proto/commit_log.c common/proto/time_series.c common/os/folder.c common/os/lines.c common/os/log.c
  common/os/process.c)
paceline_part(pace_common FOLDERS common/util common/mem common/tensor common/proto common/os
  EXCEPT ${only_for_daemons} common/tensor/kernels_isa.c
  USES PkgConfig::MSGPACK PkgConfig::XXHASH m)
include(cmake/cuda.cmake)
paceline_part(pace_daemon FOLDERS common/net FILES ${only_for_daemons}
  USES pace_common PkgConfig::ZMQ PkgConfig::JANSSON Threads::Threads)
paceline_part(pace_s3 FOLDERS common/s3 common/place USES pace_daemon PkgConfig::S3)
paceline_part(pace_worker FOLDERS worker/reduce worker/state worker/loop worker/io
  USES pace_common Threads::Threads)
paceline_part(pace_broker FOLDERS broker broker/* USES pace_daemon)
paceline_part(pace_coord FOLDERS coord coord/* USES pace_s3 PkgConfig::SQLITE PkgConfig::HTTP)
include(cmake/page.cmake)
paceline_part(pace_checkpoint FOLDERS checkpoint/* USES pace_s3)
# Some builds of xxHash can choose the processor's widest vectors. The checksums are the same.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XXHASH)
check_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h HAVE_XXH_DISPATCH)
unset(CMAKE_REQUIRED_LIBRARIES)
foreach(part pace_checkpoint pace_worker)
  target_compile_definitions(${part} PRIVATE $<$<BOOL:${HAVE_XXH_DISPATCH}>:HAVE_XXH_DISPATCH>)
endforeach()

function(paceline_kernels isa)
  add_library(kernels_${isa} OBJECT common/tensor/kernels_isa.c)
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

file(GLOB api_sources CONFIGURE_DEPENDS worker/api/*.c)
add_library(paceline SHARED ${api_sources})
target_link_libraries(paceline PRIVATE pace_worker pace_gpu)
target_link_options(paceline PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
target_include_directories(paceline INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/worker>)

paceline_part(pace_cli FOLDERS cli EXCEPT cli/main.c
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
