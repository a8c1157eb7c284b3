# Strict stand-ins for NVIDIA's libraries. LD_LIBRARY_PATH=<build>/gpu-double chooses them.
add_library(double_shared STATIC bench.c ../programs/script.c)
target_include_directories(double_shared PUBLIC ${PROJECT_SOURCE_DIR} ${UTLIST_INCLUDE_DIR})
target_link_libraries(double_shared PUBLIC cuda_headers Threads::Threads)

function(double_library name version)
  list(TRANSFORM ARGN PREPEND ${name}/)
  add_library(double_${name} SHARED ${ARGN})
  target_link_libraries(double_${name} PRIVATE double_shared)
  target_link_options(double_${name} PRIVATE LINKER:--no-undefined)
  set_target_properties(double_${name} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.${version}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpu-double)
endfunction()

double_library(cuda 1 accesses.c contexts.c copies.c errors.c events.c kernels.c memory.c streams.c)
target_sources(double_cuda PRIVATE ../support/host_kernels.c ../../common/tensor/dtype.c)
double_library(nccl 2 collectives.c communicators.c groups.c kernel.c matching.c wires.c)
target_link_libraries(double_nccl PRIVATE double_cuda)
# The double has checked the bounds of these loops, and sanitizers would triple their run time.
set_source_files_properties(../support/host_kernels.c nccl/collectives.c
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

add_executable(test-gpu-misuse programs/driver_cases.c programs/misuse.c programs/nccl_cases.c
  programs/ranks.c)
add_executable(test-gpu-device programs/device.c programs/ranks.c)
foreach(program test-gpu-misuse test-gpu-device)
  target_link_libraries(${program} PRIVATE pace_gpu double_shared)
  add_dependencies(${program} double_cuda double_nccl)
endforeach()
set_source_files_properties(programs/misuse.c PROPERTIES OBJECT_DEPENDS ${image}
  COMPILE_DEFINITIONS KERNELS_IMAGE="${image}")
