# Finds CUDA and NCCL's header, and defines pace_gpu. Nothing of theirs is linked: the kernels are
# embedded, and the driver and NCCL are loaded at run time.
set(PACELINE_CUDA AUTO CACHE STRING "Build for GPUs: ON, OFF, or AUTO where there is a toolkit")
set(PACELINE_CUDA_ARCHITECTURES all-major CACHE STRING "nvcc's -arch, such as sm_90")

if(PACELINE_CUDA)
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(PACELINE_CUDA AND NVCC)
  file(REAL_PATH ${NVCC} CUDA_ROOT)
  cmake_path(GET CUDA_ROOT PARENT_PATH CUDA_ROOT)
  cmake_path(GET CUDA_ROOT PARENT_PATH CUDA_ROOT)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${CUDA_ROOT}/include)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${CUDA_ROOT} ${CUDA_ROOT}/../nccl
    PATH_SUFFIXES include)
endif()

if(NOT (PACELINE_CUDA AND NVCC AND CUDA_INCLUDE_DIR AND NCCL_INCLUDE_DIR))
  set(remedy "put nvcc on the PATH or set CUDA_HOME, and install nccl.h or set NCCL_HOME")
  if(PACELINE_CUDA STREQUAL AUTO)
    message(STATUS "Building without GPUs. For them, ${remedy}")
  elseif(PACELINE_CUDA)
    message(FATAL_ERROR "PACELINE_CUDA needs CUDA and NCCL: ${remedy}")
  endif()
  paceline_part(pace_gpu FILES gpu/absent.c USES pace_common)
  return()
endif()

set(WITH_CUDA ON)
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})

set(image ${PROJECT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${image}
  COMMAND ${NVCC} --fatbin -arch=${PACELINE_CUDA_ARCHITECTURES} --fmad=false -O3
    -Wno-deprecated-gpu-targets -I${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/gpu/kernels.cu
    -o ${image}
  DEPENDS gpu/kernels.cu gpu/kernels.h common/tensor/half.h common/tensor/dtype.h VERBATIM)
paceline_part(pace_gpu FOLDERS gpu EXCEPT gpu/absent.c
  USES pace_common cuda_headers ${CMAKE_DL_LIBS})
set_source_files_properties(gpu/cuda_device.c PROPERTIES OBJECT_DEPENDS ${image}
  COMPILE_DEFINITIONS KERNELS_IMAGE="${image}")
